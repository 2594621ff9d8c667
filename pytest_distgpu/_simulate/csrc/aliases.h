// CPU tensors with the bytes of GPU tensors, and the way back. Nothing is copied either way.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "memory.h"

namespace distgpu {

// A tensor with the layout of `like` on another storage, and on that storage's device.
inline Tensor on_storage(const Tensor& like, c10::Storage storage) {
  auto key = storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key),
                                                         like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) impl->_set_conj(true);
  if (like.is_neg()) impl->_set_neg(true);
  return tensor;
}

inline c10::Storage gpu_storage(size_t bytes, c10::DataPtr memory) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(memory), gpu_allocator, true};
}

inline Tensor host_alias(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t end = tensor.storage_offset() * tensor.itemsize() + span_of(tensor);
  TORCH_CHECK(!tensor.numel() || end <= storage.nbytes(),
              "CUDA error: an illegal memory access was encountered: a tensor of size ",
              tensor.sizes(), " is used while its storage has ", storage.nbytes(), " bytes");
  if (Block* block = block_of(storage.data_ptr())) return on_storage(tensor, block->host);
  c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(c10::kCPU));
  return on_storage(tensor,
                    {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed)});
}

inline bool is_dense(const Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested();
}

// A sparse or nested tensor like the given one, whose dense parts are mapped to another device.
inline Tensor with_parts(const Tensor& tensor, const std::function<Tensor(const Tensor&)>& map) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (tensor.is_nested()) {
    auto* from = static_cast<at::native::NestedTensorImpl*>(impl);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        map(from->get_unsafe_storage_as_tensor()), from->get_nested_sizes(),
        from->get_nested_strides(), from->get_storage_offsets());
  }
  if (tensor.is_sparse()) {
    auto* from = static_cast<at::SparseTensorImpl*>(impl);
    Tensor values = map(from->values());
    auto key = values.is_cuda() ? DispatchKey::SparseCUDA : DispatchKey::SparseCPU;
    auto result =
        at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(key), tensor.dtype());
    auto* to = static_cast<at::SparseTensorImpl*>(result.unsafeGetTensorImpl());
    to->raw_resize_(from->sparse_dim(), from->dense_dim(), tensor.sizes());
    to->set_indices_and_values_unsafe(map(from->indices()), values);
    to->set_coalesced(from->coalesced());
    return result;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.key_set().has(DispatchKey::SparseCsr), "a tensor of layout ",
                              tensor.layout(), " cannot be on a GPU");
  auto* from = static_cast<at::SparseCsrTensorImpl*>(impl);
  Tensor values = map(from->values());
  auto key = values.is_cuda() ? DispatchKey::SparseCsrCUDA : DispatchKey::SparseCsrCPU;
  auto result = at::detail::make_tensor<at::SparseCsrTensorImpl>(
      DispatchKeySet(key), values.device(), tensor.layout(), tensor.dtype());
  static_cast<at::SparseCsrTensorImpl*>(result.unsafeGetTensorImpl())
      ->set_member_tensors(map(from->compressed_indices()), map(from->plain_indices()), values,
                           tensor.sizes());
  return result;
}

// The aliases of one operator's arguments, by which its results find their way back.
class Aliases {
 public:
  explicit Aliases(Launch& launch) : launch_(launch) {}

  Tensor to_host(const Tensor& tensor, bool writes) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    // Kernels compare tensors by identity, as in `out.is_same(self)`.
    for (size_t at = 0; at < std::min(pairs_.size(), kComparedByIdentity); ++at) {
      if (!pairs_[at].gpu.is_same(tensor)) continue;
      pairs_[at].writes |= writes;
      if (writes && is_dense(tensor)) launch_.touch(tensor, true);
      return pairs_[at].host;
    }
    Tensor host;
    if (is_dense(tensor)) {
      host = host_alias(tensor);
      launch_.touch(tensor, writes);
    } else {
      host = with_parts(tensor, [&](const Tensor& part) { return to_host(part, writes); });
    }
    pairs_.push_back({tensor, host, writes});
    return host;
  }

  // Gives each written argument the size and the storage that the kernel left its alias with.
  void write_back() {
    for (size_t at = 0, count = pairs_.size(); at < count; ++at) {
      if (!pairs_[at].writes) continue;
      Pair pair = pairs_[at];
      auto* impl = pair.gpu.unsafeGetTensorImpl();
      if (!is_dense(pair.gpu)) {
        if (!pair.gpu.is_nested())
          impl->shallow_copy_from(parts_to_gpu(pair.host).getIntrusivePtr());
        continue;
      }
      const c10::Storage &host = pair.host.storage(), &storage = pair.gpu.storage();
      bool moved = host.data() != storage.data() || host.nbytes() != storage.nbytes();
      if (moved) {
        storage.set_data_ptr_noswap(allocate_on(storage.device().index(), host.nbytes(), host));
        storage.set_nbytes(host.nbytes());
      }
      bool reshaped =
          pair.gpu.sizes() != pair.host.sizes() || pair.gpu.strides() != pair.host.strides();
      if (moved || reshaped) {
        impl->set_sizes_and_strides(pair.host.sizes(), pair.host.strides(),
                                    pair.host.storage_offset());
        launch_.touch(pair.gpu, true);
      }
    }
  }

  // A result on the current GPU: an argument, a view of one, or new memory.
  Tensor to_gpu(const Tensor& host) {
    if (!host.defined() || !host.is_cpu()) return host;
    for (const Pair& pair : pairs_) {
      if (pair.host.is_same(host)) return pair.gpu;
    }
    if (!is_dense(host)) return parts_to_gpu(host);
    for (const Pair& pair : pairs_) {
      if (is_dense(pair.host) && pair.host.storage().is_alias_of(host.storage())) {
        return on_storage(host, pair.gpu.storage());
      }
    }
    size_t bytes = host.storage().nbytes();
    Tensor tensor =
        on_storage(host, gpu_storage(bytes, allocate_on(current_gpu, bytes, host.storage())));
    launch_.touch(tensor, true);
    pairs_.push_back({tensor, host, false});
    return tensor;
  }

 private:
  static constexpr size_t kComparedByIdentity = 8;  // the long lists of optimizers need none

  Tensor parts_to_gpu(const Tensor& host) {
    return with_parts(host, [&](const Tensor& part) { return to_gpu(part); });
  }

  struct Pair {
    Tensor gpu, host;
    bool writes;
  };
  Launch& launch_;
  c10::SmallVector<Pair, 6> pairs_;
};

}  // namespace distgpu
