// Calls from the device into Python, which holds the policy and the order of streams.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/hash.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

// Declared here, since Python's headers are often not installed.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyGILState_GetThisThreadState();
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int FRAME_POSITION(void*);  // PyFrame_GetLasti, or on Python 3.10 the slower PyFrame_GetLineNumber
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace distgpu {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;

// Guards all state that threads share. It is never held while Python runs.
inline std::mutex state_mutex;
using Lock = std::lock_guard<std::mutex>;

// Threads of torch's can outlive the interpreter.
inline std::atomic<bool> python_is_alive{true};
inline thread_local bool runs_exit_handlers = false;

// Calls the function of that name that has `@native.hook`. The dispatcher converts the values and
// carries Python's exceptions, pytest's skip among them, back to the caller.
inline IValue call_python(const char* name, c10::ArrayRef<IValue> arguments = {}) {
  TORCH_CHECK(python_is_alive || (runs_exit_handlers && Py_IsInitialized()),
              "simulated GPUs were used after Python had exited");
  static const auto hook = c10::Dispatcher::singleton().findSchemaOrThrow("distgpu::hook", "");
  c10::impl::GenericList list(c10::AnyType::get());
  for (const auto& argument : arguments) list.push_back(argument);
  torch::jit::Stack stack{name, std::move(list)};
  hook.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return std::move(stack.front());
}

struct HoldGil {
  int state = PyGILState_Ensure();
  ~HoldGil() { PyGILState_Release(state); }
};

// The number that sites.py gives to the Python lines that led here, or 0 if there are none.
// A site ends at the first line of the user's, so a known one is found within a few frames.
inline int64_t current_site() {
  static auto& known = *new std::unordered_map<size_t, int64_t>;  // guarded by the GIL
  if (!python_is_alive || !PyGILState_GetThisThreadState()) return 0;
  HoldGil gil;
  c10::SmallVector<size_t, 32> prefixes;
  size_t hash = 0;
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame) {
    void* code = PyFrame_GetCode(frame);
    hash = (hash ^ reinterpret_cast<size_t>(code)) * 0x9e3779b97f4a7c15 + FRAME_POSITION(frame);
    Py_DecRef(code);
    auto found = known.find(hash);
    void* caller = found == known.end() ? PyFrame_GetBack(frame) : nullptr;
    Py_DecRef(frame);
    if (found != known.end()) return found->second;
    prefixes.push_back(hash);
    frame = caller;
  }
  if (prefixes.empty()) return 0;
  // The end of a stack counts as a frame, or this site would stand for all that begin like it.
  prefixes.push_back(~hash);
  if (auto found = known.find(~hash); found != known.end()) return found->second;
  auto site = call_python("site").toTuple();  // its number, and how many frames it has
  size_t depth = std::clamp<size_t>(site->elements()[1].toInt(), 1, prefixes.size());
  return known[prefixes[depth - 1]] = site->elements()[0].toInt();
}

}  // namespace distgpu
