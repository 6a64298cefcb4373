"""Checks an artifact set's loss and gradients."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from onnxgrad._arguments import StrPath, as_list, as_path
from onnxgrad.checking._differences import Differences, Loss, norm
from onnxgrad.checking._graph import SAMPLERS, Array, Arrays, Graph, reads, with_nested
from onnxgrad.checking._inputs import Inputs, check_names, make_generator, read_inputs
from onnxgrad.checking._limits import memory_errors_explained
from onnxgrad.checking._loss_checks import check_against_eval, check_against_forward
from onnxgrad.checking._made_up import InputMaker
from onnxgrad.checking._precision import wide_name, widen
from onnxgrad.checking._probe import Probe
from onnxgrad.checking._results import Check, Verdict, Verification, check_tolerance
from onnxgrad.checking._rounding import MARGIN, shaken_runs
from onnxgrad.checking._search import find_feeds
from onnxgrad.checking._subject import Subject, load_artifacts, load_model
from onnxgrad.checking._surrogate import QUANTIZERS, STAIRCASES, Surrogate, prepare_recording
from onnxgrad.errors import ModelError, OptionError, UnknownNameError

_TOLERANCE = 2e-3
_FLOAT16_TOLERANCE = 3e-2
_JITTER = 0.01
_UNDERFLOW = 1e-30  # A slope this small may well be zero in float32.


@memory_errors_explained()
def verify(
    directory: StrPath,
    *,
    model: onnx.ModelProto | StrPath | None = None,
    inputs: Inputs = None,
    dim: Mapping[str, int] | None = None,
    parameters: Iterable[str] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Checks the loss against the forward model's, and the gradients against finite differences.

    Args:
        directory: The folder of the artifacts, of either target, or the path of their manifest.
        model: The forward model that they were made from. Without it, the eval model stands in.
        inputs: Arrays by name, or an .npz file. Inputs that it lacks are made up.
        dim: Sizes of symbolic dimensions, for the inputs that are made up.
        parameters: Names or globs of the parameters to check; by default all.
        tolerance: The error allowed, relative to the norm of a parameter's gradient. The default
            is 2e-3, or 3e-2 for a model that computes in float16.
        seed: Of the inputs that are made up, and of the directions of the differences.
        on_progress: Gets the number of parameters checked so far, and the number in all.

    Returns:
        The findings, whose str() is the report of `onnxgrad verify`. They are true if all agree.

    Raises:
        onnxgrad.Error: The check cannot run.
    """
    check_tolerance(tolerance)
    rng = make_generator(seed)
    subject = load_artifacts(as_path("directory", directory))
    forward = None if model is None else load_model(model).graph
    names = _select(subject, as_list("parameters", parameters))
    given = read_inputs(inputs)
    check_names(given, dim or {}, [subject])
    feeds = _find_feeds(subject, forward, given, dim or {}, rng)

    is_half = TensorProto.FLOAT16 in subject.graph.types.values()
    tolerance = tolerance or (_FLOAT16_TOLERANCE if is_half else _TOLERANCE)
    loss_tolerance = _FLOAT16_TOLERANCE if is_half else _TOLERANCE / 10
    losses = check_against_eval(subject, feeds, loss_tolerance)
    if forward is not None:
        losses += check_against_forward(subject, forward, feeds, loss_tolerance)

    moved = {n: _jitter(feeds[n], rng) for n in subject.gradients}
    epsilon = float(np.finfo(np.float16 if is_half else np.float32).eps)
    checker = _GradientChecker(subject, feeds | moved, names, tolerance, epsilon, rng)
    gradients = []
    for name in names:
        gradients.append(checker.check(name))
        if on_progress is not None:
            on_progress(len(gradients), len(names))
    return Verification(
        inputs={name: feeds[name] for name in subject.data_inputs},
        losses=tuple(losses),
        gradients=tuple(gradients),
        tolerance=tolerance,
    )


def _find_feeds(
    subject: Subject,
    forward: Graph | None,
    given: Arrays,
    dim: Mapping[str, int],
    rng: np.random.Generator,
) -> Arrays:
    maker = InputMaker(subject, given, dim)
    trials: list[Callable[[Arrays], bool]] = [
        functools.partial(maker.probe.gives_numbers, [subject.loss["output"]])
    ]
    # A fused kernel may accept less than its expansion in the artifacts does.
    if forward is not None and forward.inputs.keys() <= subject.graph.inputs.keys():
        trials.append(functools.partial(Probe(forward).gives_numbers, forward.outputs))
    return find_feeds(maker, trials, rng)


def _select(subject: Subject, patterns: list[str] | None) -> list[str]:
    if patterns is None:
        return list(subject.gradients)
    if not patterns:
        raise OptionError("`parameters` is empty; leave it out to check all")
    chosen = set()
    for pattern in patterns:
        matches = [
            name
            for name in subject.gradients
            for alias in (name, subject.original_names.get(name, name))
            if alias == pattern or fnmatch.fnmatchcase(alias, pattern)
        ]
        if not matches:
            raise UnknownNameError(
                f"`parameters`: {pattern!r} matches nothing that has a gradient, such as "
                f"{list(subject.gradients)[:3]}"
            )
        chosen.update(matches)
    return [name for name in subject.gradients if name in chosen]


def _jitter(x: Array, rng: np.random.Generator) -> Array:
    """Initial values are special: they sit on kinks, and a zero matrix hides all before it."""
    noise = _JITTER * rng.standard_normal(x.shape, np.float32)
    return np.asarray(np.where(x == 0, noise, x * (1 + noise)), x.dtype)


class _GradientChecker:
    """Runs the training model once, and holds its gradients against surrogates of its loss."""

    def __init__(
        self,
        subject: Subject,
        feeds: Arrays,
        names: list[str],
        tolerance: float,
        epsilon: float,
        rng: np.random.Generator,
    ) -> None:
        self._subject, self._feeds, self._rng = subject, feeds, rng
        self._tolerance, self._epsilon = tolerance, epsilon
        self._graph, self._loss = subject.graph.copy(), subject.loss["output"]
        self._point = {name: feeds[name].astype(np.float64) for name in names}
        self._stopped = self._find_stopped()
        recorded = prepare_recording(self._graph, self._loss, self._stopped)
        outputs = [self._loss, *subject.gradients.values(), *recorded]
        self._record = self._graph.runner(outputs, optimize=True)(feeds)
        if not np.isfinite(self._record[self._loss]).all():
            raise ModelError(
                f"the loss is {self._record[self._loss].item()} on these inputs, so it has no "
                "gradient to check. Give real inputs with `inputs`."
            )
        gradients = [self._record[name] for name in subject.gradients.values()]
        sizes = [norm(g) / math.sqrt(g.size) for g in gradients if g.size]
        # What rounding leaves in each element of a gradient that is zero in exact arithmetic.
        self._residue = min(100 * epsilon, 1e-3) * max(filter(math.isfinite, sizes), default=0)

        self._doubts: dict[str, str] = {}  # Why a parameter's gradient may differ on purpose.
        self._note_doubts()
        self._surrogate: tuple[Graph, str]  # What the differences were last taken of.
        self._differences = {0: self._prepare(staircase_slope=0)}

    def check(self, name: str) -> Check:
        gradient = self._record[self._subject.gradients[name]]
        negligible = self._residue * math.sqrt(gradient.size)
        is_finite = np.isfinite(gradient).all()
        check = self._differences[0].check(name, gradient, self._tolerance, negligible)
        if check.verdict is not Verdict.AGREES and name in self._before(STAIRCASES):
            if 1 not in self._differences:
                self._differences[1] = self._prepare(staircase_slope=1)
            second = self._differences[1].check(name, gradient, self._tolerance, negligible)
            if second.verdict is Verdict.AGREES:
                check = dataclasses.replace(second, note="as a straight-through estimate")
        if check.verdict is Verdict.DISAGREES and math.isfinite(check.difference):
            check = self._allow_for_saturation(check, gradient, negligible)
        if check.verdict is Verdict.DISAGREES and name in self._doubts and is_finite:
            note = f"{check.note}, but {self._doubts[name]}"
            check = dataclasses.replace(check, verdict=Verdict.UNDECIDED, note=note)
        if self._residue == 0 and check.verdict is not Verdict.DISAGREES and not gradient.any():
            note = "every gradient is zero on these inputs; give others with `inputs`"
            check = dataclasses.replace(check, verdict=Verdict.UNDECIDED, note=note)
        return dataclasses.replace(check, original_name=self._subject.original_names.get(name, ""))

    def _allow_for_saturation(self, check: Check, gradient: Array, negligible: float) -> Check:
        """An alarm stands only if it exceeds what rounding does to the gradient and to the loss."""
        scatter = max(MARGIN * self._gradient_scatter[check.name], negligible, _UNDERFLOW)
        differences = self._differences[0].noisier(self._loss_scatter)
        second = differences.check(check.name, gradient, self._tolerance, scatter)
        if second.verdict is Verdict.DISAGREES:
            return check
        note = f"{check.note}, but rounding can do that, as where an activation saturates"
        return dataclasses.replace(check, verdict=Verdict.UNDECIDED, note=note)

    @functools.cached_property
    def _gradient_scatter(self) -> dict[str, float]:
        steps = Surrogate(self._graph, self._loss, self._point, self._record)
        steps.fix_randomness()
        outputs = {name: self._subject.gradients[name] for name in self._point}
        runs = [
            [norm(run[output] - self._record[output]) for output in outputs.values()]
            for run in shaken_runs(steps.graph, outputs.values(), self._feeds)
        ]
        # The second largest, since one run may cross a kink, and in others the errors cancel.
        return dict(zip(outputs, np.sort(np.nan_to_num(runs, nan=math.inf), axis=0)[-2]))

    @functools.cached_property
    def _loss_scatter(self) -> float:
        graph, output = self._surrogate
        feeds = self._feeds | {wide_name(name): x for name, x in self._point.items()}
        losses = [run[output].item() for run in shaken_runs(graph, [output], feeds)]
        return float(np.nan_to_num(np.std(losses), nan=math.inf))

    def _find_stopped(self) -> list[str]:
        """The tensors that `stop_gradient` named, themselves or by their node."""
        wanted = self._subject.stop_gradient
        of_nodes = [name for name, node in self._graph.producers.items() if node.name in wanted]
        return [name for name in wanted if name in self._graph] + of_nodes

    def _before(self, op_types: frozenset[str], *, only_nested: bool = False) -> set[str]:
        """The tensors that go into a node of one of these operators."""
        names = [
            name
            for node in self._graph.nodes([self._loss])
            if any(inner.op_type in op_types for inner in with_nested([node]))
            and not (only_nested and node.op_type in op_types)
            for name in reads(node)
        ]
        return self._graph.sources(names)

    def _doubt(self, names: Iterable[str], reason: str) -> None:
        self._doubts.update(dict.fromkeys(names, reason))

    def _note_doubts(self) -> None:
        # The generator merges equal tensors, so a stopped one may be gone, or also serve unstopped.
        known = {*self._stopped, *(node.name for node in self._graph.producers.values())}
        is_lost = not known.issuperset(self._subject.stop_gradient)
        self._doubt(
            self._point if is_lost else self._graph.sources(self._stopped),
            "`stop_gradient` may account for that",
        )
        self._doubt(
            self._before(STAIRCASES), "it goes through rounding, where any rule is a choice"
        )
        self._doubt(
            self._before(QUANTIZERS | SAMPLERS | {"Dropout"}, only_nested=True),
            "it goes through a subgraph that quantizes or draws random numbers",
        )

    def _prepare(self, staircase_slope: float) -> Differences:
        def surrogate(smooth: bool) -> Graph:
            steps = Surrogate(self._graph, self._loss, self._point, self._record)
            steps.fix_randomness()
            steps.level_staircases(staircase_slope)
            if smooth:
                steps.straighten_kinks()
                steps.convolve_changes()
                steps.unround_quantizers()
            steps.hold(self._stopped)
            return steps.graph

        for smooth in (True, False):
            for in_float64 in (True, False):
                try:
                    loss = self._as_function(surrogate(smooth), in_float64)
                    # A surrogate is the same function only if it gives the same loss.
                    expected, slack = self._record[self._loss].item(), self._tolerance
                    if math.isclose(loss({}), expected, rel_tol=slack, abs_tol=1e-3 * slack):
                        return Differences(loss, self._point, self._epsilon, self._rng)
                except (KeyError, ModelError):
                    pass  # The next attempt asks for less.
            self._doubt(self._before(QUANTIZERS), "it goes through a quantizer that has no slope")
        self._doubt(self._point, "the loss differs from run to run")
        loss = self._as_function(surrogate(smooth=False), in_float64=False)
        return Differences(loss, self._point, self._epsilon, self._rng)

    def _as_function(self, surrogate: Graph, in_float64: bool) -> Loss:
        graph, output = self._surrogate = widen(
            surrogate, self._loss, self._point, nodes=in_float64
        )
        run = graph.runner([output])

        def loss(changed: Mapping[str, Array]) -> float:
            point = {
                wide_name(name): np.asarray(x) for name, x in {**self._point, **changed}.items()
            }
            return float(run(self._feeds | point)[output].item())

        return loss
