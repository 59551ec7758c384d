"""Running PyTorch code in evaluation mode, and leaving every module as it was found."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..core.extras import require_extra


def import_torch() -> Any:
    """PyTorch, or an error that says how to install it."""
    return require_extra("torch", "torch", "`TorchModel`")


@contextlib.contextmanager
def evaluating(modules: Iterable[Any], *, also_others: bool) -> Iterator[None]:
    """Puts modules in evaluation mode, and afterwards gives each part its own mode back.

    Args:
        modules: Those that are known to be used.
        also_others: Whether to do the same for any module that this thread calls meanwhile. That
            is the only way to find the networks behind a plain function.
    """
    was_training: dict[Any, bool] = {}  # Each part comes before its children.

    def switch_off(module: Any) -> None:
        if module in was_training:
            return
        modes = {part: _is_training(part) for part in module.modules()}
        for part, mode in modes.items():
            was_training.setdefault(part, mode)
        if any(modes.values()):
            switch_mode(module, training=False)

    try:
        for module in modules:
            switch_off(module)
        with _before_each_module(switch_off) if also_others else contextlib.nullcontext():
            yield
    finally:
        for part, mode in was_training.items():
            if _is_training(part) != mode:
                switch_mode(part, training=mode)


def switch_mode(module: Any, *, training: bool) -> None:
    """Calls the module's own switch, which may do more than set a flag."""
    with contextlib.suppress(NotImplementedError):  # An exported program has only one mode.
        if training:
            module.train()
        else:
            module.eval()


def uncompiled() -> contextlib.AbstractContextManager:
    """Runs what `torch.compile` wraps as it was written.

    A compiled graph has no second backward pass, may not be pulled back twice, and would be
    compiled again for each size of batch.
    """
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return contextlib.nullcontext()
    return import_torch().compiler.set_stance("force_eager")


def _is_training(module: Any) -> bool:
    return getattr(module, "training", False)  # A frozen script has lost this attribute.


@contextlib.contextmanager
def _before_each_module(visit: Callable[[Any], None]) -> Iterator[None]:
    thread = threading.get_ident()

    def hook(module: Any, _inputs: Any) -> None:
        if threading.get_ident() == thread:
            visit(module)

    register = import_torch().nn.modules.module.register_module_forward_pre_hook
    with register(hook), warnings.catch_warnings():
        # It says that the hook is called twice for a compiled module, which does no harm here.
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        yield
