"""Finding the wrappers in a model, in the unittest style."""

from torch.nn import Linear, Sequential

from fsdp_lite import FSDP
from pytest_distgpu.testcase import DistributedTestCase, run_tests, skip_if_asan, skip_if_lt_x_gpu


class TestFsdpModules(DistributedTestCase):
    @property
    def world_size(self):
        return 2

    @skip_if_asan
    @skip_if_lt_x_gpu(2)
    def test_on_gpus(self):
        self.check(self.device)

    @skip_if_asan
    def test_on_cpu(self):
        self.check("cpu")

    def check(self, device):
        def layer():
            return Linear(4, 4, device=device)

        def unit(module):
            return FSDP(module, self.process_group)

        model = Sequential(
            layer(), unit(Sequential(unit(layer()), layer())), unit(layer()), layer()
        )

        outer, inner, sibling = (model.get_submodule(name) for name in ("1", "1.0", "2"))
        self.assertIs(inner, outer.module[0])
        self.assertEqual(FSDP.fsdp_modules(model), [outer, inner, sibling])
        self.assertEqual(FSDP.fsdp_modules(model, root_only=True), [outer, sibling])
        self.assertEqual(FSDP.fsdp_modules(outer, root_only=True), [outer])
        self.assertEqual(FSDP.fsdp_modules(model[0]), [])


if __name__ == "__main__":
    run_tests()
