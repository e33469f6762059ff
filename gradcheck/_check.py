"""One check, from a problem to its report."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from gradcheck import _surrogates, _validation
from gradcheck._config import Config
from gradcheck._engine import Engine
from gradcheck._nonfinite import Place, explain_nonfinite
from gradcheck._objective import Objective
from gradcheck._problem import Arrays, Mode, Problem
from gradcheck._report import Comparison, GradientReport
from gradcheck._summary import summarize
from gradcheck._sweep import sweep
from jaxops.report import Finding, listed

_HEADLINES = {
    "no_derivative": "{} cannot be computed",
    "malformed": "the traced program is not well formed",
    "nondeterministic": "the function is not deterministic",
    "forward_pass": "a custom rule changes the function's value",
    "nonfinite": "the function's value is not finite",
}


def check(problem: Problem, config: Config, compare: bool = True) -> GradientReport:
    """Check each order and mode that `config` asks for, and stop at the first that does not pass.

    Without `compare`, only validate.
    """
    if not problem.program.jaxpr.out_avals or not any(
        t.size for t in problem.program.jaxpr.out_avals
    ):
        summary = "nothing was compared: the function returns no floats, so it has no gradient"
        return GradientReport(status="inconclusive", summary=summary)
    _surrogates.check_names(problem.program, config.surrogates)
    modes: list[Mode] = ["reverse", "forward"] if config.mode == "both" else [config.mode]
    rng, problems, reports = np.random.default_rng(config.seed), [problem], []
    with np.errstate(all="ignore"):  # steps that leave the function's domain are expected
        for order in range(1, config.order + 1):
            if order > 1:
                problems = [lower.derivative(mode, rng) for lower in problems for mode in modes]
            for each in problems:
                for mode in modes:
                    reports.append(_check(each, mode, config, _subject(order, mode), compare))
                    if not reports[-1]:
                        return reports[-1]
    if len(reports) == 1:
        return reports[0]
    also = f"Passed up to order {config.order}, in {' and '.join(modes)} mode."
    return dataclasses.replace(reports[0], notes=(*reports[0].notes, also))


def _subject(order: int, mode: Mode) -> str:
    if order == 1:
        return "the gradient" if mode == "reverse" else "the forward-mode derivative"
    return f"the {mode}-mode derivative of order {order}"


def _check(
    problem: Problem, mode: Mode, config: Config, subject: str, compare: bool
) -> GradientReport:
    declared = _surrogates.declared(problem.program, config.surrogates) if config.surrogates else []
    report = _Stage(_surrogates.straightened(problem, declared), mode, config, subject).run(compare)
    notes = [f"Taken as meant to differ: {listed(config.surrogates)}."] if declared else []
    explained = any(finding.kind.startswith("custom_") for finding in report.findings)
    if (
        report.method
        and not (report or explained)
        and (control := _surrogates.step_control(problem.program))
    ):
        held = _surrogates.straightened(problem, declared + control)
        if (again := _Stage(held, mode, config, subject).run(compare)) or report.status != "failed":
            report = again
            notes.append(
                "A solver's adaptive steps were held fixed, as its own derivative holds them."
            )
    return dataclasses.replace(report, notes=(*report.notes, *notes))


@dataclasses.dataclass(frozen=True)
class _Stage:
    """The first derivative of one problem, in one mode."""

    problem: Problem
    mode: Mode
    config: Config
    subject: str

    def run(self, compare: bool) -> GradientReport:
        problem, config = self.problem, self.config
        engine = Engine.choose(problem.program, problem.values, config)
        try:
            derivative = problem.trace_derivative(self.mode)
        except Exception as error:
            if config.debug:
                raise
            return self._invalid([_validation.undifferentiable(problem, self.mode, error)])
        if config.validate and (findings := list(_validation.malformed(problem, derivative))):
            return self._invalid(findings)

        # The derivative as the user runs it, for the overflows that a wider type hides.
        seeds = problem.native_seeds(self.mode, config.seed)
        inputs = [*problem.values, *problem.fixed, *seeds]
        run_native = engine.compile(lambda *xs: derivative.run(xs), *inputs, wide=False)
        objective = Objective(problem, derivative, self.mode, engine, config.seed)
        native = run_native(*inputs)

        if config.validate:
            findings = list(_validation.nonfinite_value(objective, native, seeds))
            if findings := findings or list(_validation.inconsistent(objective)):
                return self._invalid(findings)
        elif (finite := _finite_part(problem, native)) is not None:
            return dataclasses.replace(self, problem=finite).run(compare)
        if report := list(self._nonfinite_derivative(objective, native, seeds)):
            return report[0]
        del native

        unused = tuple(_validation.unused(objective)) if config.validate else ()
        if compare:
            report_ = self._compare(objective)
        else:
            summary = "the function is deterministic and finite, and its derivative is well formed"
            report_ = GradientReport(status="passed", summary=summary)
        notes = [f"The output does not depend on {listed(unused)}."] if unused else []
        return dataclasses.replace(report_, unused=unused, notes=(*report_.notes, *notes))

    def _compare(self, objective: Objective) -> GradientReport:
        report = summarize(objective, sweep(objective, self.config), self.config, self.subject)
        if not report or (other := objective.nonlinear_variant()) is None:
            return report
        again = summarize(other, sweep(other, self.config), self.config, self.subject)
        note = "It is right only for some cotangents. These figures are for the output times -2."
        return report if again else dataclasses.replace(again, notes=(note, *again.notes))

    def _invalid(self, findings: Sequence[Finding]) -> GradientReport:
        summary = _HEADLINES[findings[0].kind].format(self.subject)
        return GradientReport(status="failed", summary=summary, findings=tuple(findings))

    def _nonfinite_derivative(
        self, objective: Objective, native: Arrays, seeds: Arrays
    ) -> Iterator[GradientReport]:
        first = len(objective.baseline.outputs)
        variables = objective.variables if self.mode == "reverse" else [None] * first
        rows, places = [], []
        for result, (variable, leaf) in enumerate(
            zip(variables, native[first:], strict=True), first
        ):
            flat = np.asarray(leaf).reshape(-1)
            if np.isfinite(flat).all():
                continue
            bad = np.flatnonzero(~np.isfinite(flat))
            if variable is not None and variable.selected is not None:
                bad = np.intersect1d(bad, variable.selected)
            for index in bad[:100]:
                label = variable.label(index) if variable else "an output"
                places.append(
                    Place(result, index, f"That makes {self.subject} {flat[index]} at `{label}`.")
                )
                if variable:
                    rows.append(
                        Comparison(
                            variable.path,
                            variable.index(index),
                            float(flat[index]),
                            np.nan,
                            np.inf,
                            "wrong",
                        )
                    )
        wide_is_finite = bool(np.isfinite(objective.leaf_norms).all())
        if places:
            cause = explain_nonfinite(self.problem, self.mode, seeds, places[0], wide_is_finite)
            summary = f"{self.subject} is not finite, because of `{cause.name}`"
            yield GradientReport(
                status="failed", summary=summary, findings=(cause,), mismatches=tuple(rows)
            )
        elif not wide_is_finite:
            summary = f"{self.subject} is finite only through rounding: in {objective.engine.dtype} it is not"
            yield GradientReport(status="inconclusive", summary=summary)


def _finite_part(problem: Problem, native: Arrays) -> Problem | None:
    """The problem without its non-finite outputs, if it has some and also others."""
    masks = [np.isfinite(np.asarray(out)) for out in native[: len(problem.program.jaxpr.out_avals)]]
    if all(mask.all() for mask in masks) or not any(mask.any() for mask in masks):
        return None

    def function(variables: Arrays, fixed: Arrays) -> Arrays:
        return [
            out[mask] for out, mask in zip(problem.function(variables, fixed), masks, strict=True)
        ]

    return dataclasses.replace(problem, function=function)
