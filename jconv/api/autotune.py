"""``autotune``: benchmarking the candidates for every pass of a function, ahead of its use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

import jax

from jconv.api import explain
from jconv.api.explain import Explanation
from jconv.autotuning import autotuner, worker

_CLEAR_LINE = "\r\x1b[K"


def autotune(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Benchmark the candidates for each pass in ``fn(*args, **kwargs)``, and cache the results.

    ``fn`` is not run. Arguments may be arrays, ``jax.ShapeDtypeStruct`` or pytrees of them. Kernels
    that have not been validated on this device kind are validated first, and cached results are not
    measured again. If anything was measured, JAX's caches are cleared so that ``fn`` is recompiled.
    Progress is shown if standard error is a terminal.

    Returns:
        The report of :func:`explain` after autotuning.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    try:
        return autotune_function(fn, args, kwargs, True, _print_progress if is_terminal else None)
    finally:
        worker.stop_worker()
        if is_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def autotune_function(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    exhaustive: bool,
    report_progress: Callable[[str], None] | None = None,
) -> Explanation:
    """Autotune the passes in ``fn(*args, **kwargs)``, and leave the worker running for more.

    Unless ``exhaustive``, only the first config of each algorithm is benchmarked.
    ``report_progress`` is called with a description of each step.
    """
    explanation = explain.explain(fn, *args, **kwargs)
    process_count = max((selection.target.process_count for selection in explanation), default=1)
    if process_count > 1:
        raise ValueError(
            f"autotune was called in one of {process_count} processes, whose timings would differ; "
            "tune in a single process, and set JCONV_CACHE_DIR to a directory that all share"
        )
    passes = [(selection.problem, selection.target) for selection in explanation]
    try:
        has_new_results = autotuner.autotune_problems(passes, exhaustive, report_progress)
    except OSError:
        jax.clear_caches()  # the other passes may have new results
        raise
    if not has_new_results:
        return explanation
    jax.clear_caches()
    return explain.explain(fn, *args, **kwargs)


def _print_progress(step: str) -> None:
    print(f"{_CLEAR_LINE}jconv.autotune: {step}", end="", file=sys.stderr, flush=True)
