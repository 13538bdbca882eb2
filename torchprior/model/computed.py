"""Values that a module computes from its stored parameters: by ``parametrize``, ``prune`` or a norm's hook."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


class Computed(NamedTuple):
    module: nn.Module
    name: str
    stored: list[Tensor]  # what takes the place of the plain parameter
    sources: list[Tensor]  # those, and any parameters of the function
    masked: bool  # The value is the stored tensor times a pruning mask.

    def value(self) -> Tensor:
        """Compute the value anew, as in eval mode: with no dropout, and no step of a power iteration."""
        module = self.module
        if parametrize.is_parametrized(module, self.name):
            functions: Any = module.parametrizations[self.name]  # type: ignore[index]
            training = [each for each in functions.modules() if each.training]
            try:
                for each in training:
                    each.training = False
                return functions()
            finally:
                for each in training:
                    each.training = True
        for hook in _hooks(module):
            if _prunes(hook) and hook._tensor_name == self.name:
                return hook.apply_mask(module)
            if isinstance(hook, WeightNorm) and hook.name == self.name:
                return hook.compute_weight(module)
            if isinstance(hook, SpectralNorm) and hook.name == self.name:
                return hook.compute_weight(module, do_power_iteration=False)
        return getattr(module, self.name)  # The function has been removed.


def computed_by(module: nn.Module) -> Iterator[Computed]:
    for name, functions in module._modules["parametrizations"].items() if parametrize.is_parametrized(module) else ():  # type: ignore[union-attr, operator]
        masked = all(type(each).__name__ == "FakeSparsity" for each in functions)  # torch.ao's pruning mask
        yield Computed(module, name, list(functions.parameters(recurse=False)), list(functions.parameters()), masked)
    for hook in _hooks(module):
        if _prunes(hook) or isinstance(hook, WeightNorm | SpectralNorm):
            name = hook._tensor_name if _prunes(hook) else hook.name
            suffixes = ("_v", "_g") if isinstance(hook, WeightNorm) else ("_orig",)
            stored = [getattr(module, name + suffix) for suffix in suffixes]
            yield Computed(module, name, stored, stored, _prunes(hook))


def _hooks(module: nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def _prunes(hook: Any) -> bool:
    """Know the hooks of ``torch.nn.utils.prune``, which torch does not import by itself."""
    return hasattr(hook, "apply_mask") and hasattr(hook, "_tensor_name")
