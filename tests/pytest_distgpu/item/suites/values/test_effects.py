"""The effect of a wide-scoped fixture holds in the ranks, or the test fails."""

import io
import json
import logging
import os
import socket
import sys
import tempfile
import threading
import types
import warnings
from unittest import mock

import freezegun
import pytest
import torch

from pytest_distgpu import once, per_rank

pytestmark = pytest.mark.world_size(1)
wide = pytest.fixture(scope="class")  # outside a class, it ends with the test
storage = types.SimpleNamespace(delete=os.remove, dry_run=False, old=1, hooks=[], kinds={})


class Settings:
    level = 0


class Lazy(dict):
    """Like the tables of transformers' Auto classes, which import a model for each key."""

    def keys(self):
        raise ImportError

    __iter__ = items = values = keys


table = json.lazy_table = Lazy(key=1)
json._cache, json._count = None, 0


@wide
def gives_none():
    yield


@wide
def needs_none(gives_none):
    return "data"


@wide
def gives_mock():
    return {"client": mock.MagicMock()}


@wide
def patches():
    with mock.patch("json.detect_encoding", len):
        yield "data"


@wide
def patches_dict():
    with mock.patch.dict(json.decoder.BACKSLASH, x="y"):
        yield "data"


@wide
def monkeypatches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("json.__version__", "0")
        yield "data"


@wide
def assigns_to_library():
    plain, json.detect_encoding = json.detect_encoding, lambda data: "ascii"
    yield "data"
    json.detect_encoding = plain


@wide
def assigns_mock():
    storage.delete = mock.Mock()
    yield "data"
    storage.delete = os.remove


@wide
def assigns_lock():
    storage.lock = threading.Lock()
    yield "data"
    del storage.lock


@wide
def freezes():
    with freezegun.freeze_time("2020-01-01"):
        yield "data"


@wide
def sets_dtype():
    torch.set_default_dtype(torch.float64)
    yield torch.float64
    torch.set_default_dtype(torch.float32)


@wide
def sets_precision():
    torch.set_float32_matmul_precision("medium")
    yield "medium"
    torch.set_float32_matmul_precision("highest")


@wide
def enters_mode():
    with torch.overrides.BaseTorchFunctionMode():
        yield "data"


@wide
def assigns_to_class():
    plain, torch.nn.Linear.extra_repr = torch.nn.Linear.extra_repr, lambda self: ""
    yield "data"
    torch.nn.Linear.extra_repr = plain


@wide
def assigns_setting():
    plain, torch.hub.READ_DATA_CHUNK = torch.hub.READ_DATA_CHUNK, 1
    yield "data"
    torch.hub.READ_DATA_CHUNK = plain


@wide
def adds_hook():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield "data"


@wide
def records():
    with warnings.catch_warnings(record=True) as caught:
        yield caught


@wide
def captures_logs():
    handler = logging.StreamHandler(io.StringIO())
    logging.getLogger("job").addHandler(handler)
    yield handler.stream
    logging.getLogger("job").removeHandler(handler)


@wide
def logs_to_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    logging.getLogger("job").addHandler(handler := logging.FileHandler(folder / "job.log"))
    yield folder
    logging.getLogger("job").removeHandler(handler)
    handler.close()


logging.getLogger("early").addHandler(early_handler := logging.StreamHandler(io.StringIO()))


@wide
def gives_log():
    return {"log": early_handler.stream}


@wide
def patches_what_it_imports():
    import colorsys

    plain, colorsys.rgb_to_hls = colorsys.rgb_to_hls, lambda *color: color
    yield "data"
    colorsys.rgb_to_hls = plain


@wide
def opens_group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield "data"
    torch.distributed.destroy_process_group()


@pytest.fixture
def named(request):
    return request.getfixturevalue(request.param)


with open(os.path.join(os.path.dirname(__file__), "refused.json")) as file:
    REFUSED = json.load(file)


@pytest.mark.parametrize("named", REFUSED, indirect=True)
def test_refused(named):
    pass


@wide
def calls():
    calls = []
    yield {"calls": calls}
    assert not calls


def test_records_for_the_teardown(calls):
    calls["calls"].append("delete")


def test_ok_records_nothing(calls):
    assert calls == {"calls": []}


@wide
def server():
    requests = []

    def serve():
        with listener, listener.accept()[0] as client:
            requests.append(client.recv(8))

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, daemon=True).start()
    return listener.getsockname(), requests


def test_records_in_the_pytest_process(server):
    address, requests = server
    with socket.create_connection(address) as connection:
        connection.send(b"DELETE")
        connection.recv(1)
    assert requests == []  # true of the copy alone


@wide
def private_setting():
    plain, tempfile._text_openflags = tempfile._text_openflags, -1
    yield "data"
    tempfile._text_openflags = plain


@wide
def setting_in_an_object():
    plain, json._default_encoder.sort_keys = json._default_encoder.sort_keys, True
    yield "data"
    json._default_encoder.sort_keys = plain


@pytest.mark.parametrize("named", ["private_setting", "setting_in_an_object"], indirect=True)
def test_undone(named):
    pass


@wide
def imports_late():
    with pytest.warns(DeprecationWarning) as caught:
        import late_settings

    late_settings.dry_run = True
    return caught[0].filename


def test_ok_a_module_that_the_fixture_imported(imports_late):
    assert sys.modules["late_settings"].dry_run
    assert imports_late == __file__


model, bias = torch.nn.Linear(1, 1), torch.zeros(1)


@wide
def optimizer():
    bias.fill_(2)
    return torch.optim.SGD(model.parameters(), lr=1)


def test_ok_global_tensors(optimizer):
    before = model.bias.item()
    model.bias.sum().backward()
    optimizer.step()
    assert (model.bias.item(), bias.item()) == (pytest.approx(before - 1), 2)


@wide
def the_global():
    return storage


def test_ok_a_global_stays_one_object(the_global, monkeypatch):
    monkeypatch.setattr(the_global, "dry_run", True)
    assert storage.dry_run


@wide
def assigns():
    deleted = []
    storage.delete, storage.dry_run, Settings.level = lambda file: deleted.append(file), True, 2
    storage.hooks.append("hook")
    storage.kinds[1] = "kind"
    del storage.old
    return deleted


def test_ok_carried(assigns):
    storage.delete("file")
    assert (assigns, storage.dry_run, Settings.level) == (["file"], True, 2)
    assert (storage.hooks, storage.kinds, hasattr(storage, "old")) == (["hook"], {1: "kind"}, False)


def test_ok_nothing_is_carried_to_other_tests():
    assert (storage.delete, storage.hooks, storage.old, Settings.level) == (os.remove, [], 1, 0)


@wide
@per_rank
def in_each_rank():
    with mock.patch.object(storage, "delete") as spy:
        yield spy


@wide
@once
def only_here():
    with mock.patch.object(storage, "dry_run", "patched"):
        yield


def test_ok_marked(in_each_rank, only_here):
    storage.delete("file")
    in_each_rank.assert_called_once()
    assert storage.dry_run is False


@wide
def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()


@wide
def path(tmp_path_factory):
    with mock.patch("json.detect_encoding"):  # over before the test
        torch.manual_seed(0)
    torch.hub.READ_DATA_CHUNK += 1  # as a counter would
    json._cache, json._count = "filled", 1
    globals()["__compiled_fn_1"] = threading.Lock()  # as torch.compile would
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, FIRST="1"):
        patch.setenv("SECOND", "2")
        yield tmp_path_factory.mktemp("data")
    json._cache, json._count = None, 0  # as torch._dynamo.reset() would


@pytest.fixture(scope="class", params=[None])
def precision(request):
    return request.param


def test_ok_unmarked(address, path, precision):
    socket.create_connection(address).close()
    assert (path.is_dir(), precision) == (True, None)
    assert os.environ["FIRST"] + os.environ["SECOND"] == "12"
