"""Runs a model on an example, and records each ATen op with the shapes of its tensors."""

import contextlib
import enum
import random
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torchprior.structure.copying import cloned, named_tensors, tensors_in


class Example(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]


class Origin(enum.Flag):
    """What a tensor was computed from."""

    CONSTANTS = 0
    WEIGHTS = enum.auto()  # parameters and buffers
    INDICES = enum.auto()  # integer and Boolean inputs, such as tokens, masks and lengths; also random numbers
    FEATURES = enum.auto()  # floating-point inputs


@dataclass(eq=False)
class Value:
    """A tensor at one point of the run, without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: Origin
    name: str | None = None  # of a parameter or buffer
    number: Any = None  # of a constant with one element
    overwritten: bool = False  # It was read after a write through another view of its memory.

    @property
    def is_activation(self) -> bool:
        return Origin.FEATURES in self.origin or (Origin.INDICES | Origin.WEIGHTS) in self.origin


@dataclass(eq=False)
class Step:
    func: Any
    args: dict[str, Any]  # by their names in the op's schema, with a Value for each tensor
    outputs: list[Value]
    module: nn.Module  # whose forward ran the op
    where: str  # that module's name

    def __post_init__(self) -> None:
        self.name = _name(self.func)
        self.inputs: list[Value] = [each for each in tree_leaves(self.args) if isinstance(each, Value)]

    def __str__(self) -> str:
        return f"{self.name.strip('_')} in {self.where or type(self.module).__name__}"


@dataclass
class Trace:
    training: bool
    steps: list[Step] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    seen: dict[str, list[Value]] = field(default_factory=lambda: defaultdict(list))  # by each module's own forward
    error: Exception | None = None  # what ended the run early


def trace(model: nn.Module, example: Example, training: bool, whole: Container[str]) -> Trace:
    """Run ``model``, which this may change. An op made of other ops is recorded as those, unless it is in ``whole``."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, _NormBase):
            module.training = False  # Batch statistics would refuse a batch of one.
    args, kwargs = cloned(example)
    recorder = _Recorder(model, (args, kwargs), Trace(training), whole)
    try:
        # Only in inference mode does a dispatch mode see ops such as linear before they are taken apart.
        with same_random_numbers(model), torch.inference_mode(), _as_if_compiling(), _Escapes(recorder), recorder:
            outputs = model(*args, **kwargs)
        recorder.trace.outputs = [recorder.value(each) for each in tensors_in(outputs)]
    except Exception as error:
        recorder.trace.error = error
    finally:
        for hook in recorder.hooks:
            hook.remove()
    return recorder.trace


@contextlib.contextmanager
def same_random_numbers(model: nn.Module) -> Iterator[None]:
    """Put the random generators back afterwards."""
    devices = {each.device for each in model.parameters() if each.device.type not in ("cpu", "meta")}
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices), device_type=next(iter(devices)).type if devices else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _as_if_compiling() -> Iterator[None]:
    """Have libraries skip the shortcuts for which they look at a tensor's values, as ``torch.export`` has them do."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, inputs: Any, trace: Trace, whole: Container[str]) -> None:
        super().__init__()
        self.trace, self.whole = trace, whole
        self.values = WeakIdKeyDictionary()  # For each tensor, its Value and the writes to its memory until then.
        self.writes: dict[int, list[Origin]] = defaultdict(list)  # by address
        self.names = {module: name for name, module in model.named_modules()}
        self.stack = [model]
        self.hooks = [each.register_forward_pre_hook(self._enter, prepend=True) for each in self.names]
        self.hooks += [each.register_forward_hook(self._leave, always_call=True) for each in self.names]
        for tensor in tensors_in(inputs):
            self._note(tensor, Origin.FEATURES if tensor.is_floating_point() else Origin.INDICES)
        for name, tensor in named_tensors(model).items():
            self._note(tensor, Origin.WEIGHTS).name = name

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if name not in self.whole:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        step = self.step(func, given, leaves_torch=torch.Tag.data_dependent_output in func.tags)
        origin = Origin.CONSTANTS
        for each in step.inputs:
            origin |= each.origin
        if name.startswith("new_") or name.endswith("_like") or name == "empty":
            origin = Origin.INDICES
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(0)  # Layers that are skipped at random must be the same in each run.
            origin |= Origin.INDICES
        result = func(*args, **kwargs)
        for each in schema:
            for tensor in tensors_in(given[each.name]) if each.alias_info and each.alias_info.is_write else ():
                self.writes[_memory(tensor)].append(origin)
        for tensor in tensors_in(result):
            step.outputs.append(self._note(tensor, origin))
            if not origin and tensor.numel() == 1 and not tensor.is_meta:
                step.outputs[-1].number = tensor.item()
        self.trace.seen[step.where] += step.outputs
        self.trace.steps.append(step)
        return result

    def step(self, func: Any, given: dict[str, Any], leaves_torch: bool) -> Step:
        args = {name: self._described(each) for name, each in given.items()}
        step = Step(func, args, [], self.stack[-1], self.names[self.stack[-1]])
        if leaves_torch and any(each.is_activation for each in step.inputs):
            raise RuntimeError(
                f"{step.where or 'its forward'} takes an activation's values out of torch (by if, item, tolist or "
                "numpy), so other inputs may take another path than the example"
            )
        return step

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            if isinstance(tensor, nn.Parameter):
                raise RuntimeError(
                    f"{self.names[self.stack[-1]] or 'its forward'} uses a parameter that a copy of the model does not "
                    "hold, as through a closure, a global or a forward that was replaced"
                )
            return self._note(tensor, Origin.CONSTANTS)
        value, writes = self.values[tensor]
        for origin in self.writes[_memory(tensor)][writes:]:
            value.overwritten, value.number = True, None
            value.origin |= origin
        return value

    def _described(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._described(each) for each in arg]
        return self.value(arg) if isinstance(arg, Tensor) else arg

    def _note(self, tensor: Tensor, origin: Origin) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, origin)
        self.values[tensor] = value, len(self.writes[_memory(tensor)])
        return value

    def _enter(self, module: nn.Module, args: tuple) -> None:
        self.stack.append(module)
        self._show(args)

    def _leave(self, module: nn.Module, args: tuple, outputs: Any) -> None:
        self.stack.pop()
        self._show(outputs)

    def _show(self, tensors: Any) -> None:
        known = [self.values[each][0] for each in tensors_in(tensors) if each in self.values]
        self.trace.seen[self.names[self.stack[-1]]] += known


class _Escapes(TorchFunctionMode):
    """Sees the reads that pass the dispatcher by. Being active also turns off ``nn.Transformer``'s fused paths."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            self.recorder.trace.steps.append(self.recorder.step(func, {"self": args[0]}, leaves_torch=True))
        return func(*args, **(kwargs or {}))


def _name(func: Any) -> str:
    """Name an op, and its in-place form alike. Ops from outside ATen keep their namespace."""
    name = func.__name__.partition(".")[0].removesuffix("_")
    return name if getattr(func, "namespace", "aten") == "aten" else f"{func.namespace}.{name}"


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
