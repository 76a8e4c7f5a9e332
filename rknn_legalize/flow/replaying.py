"""A plan in a report, and --plan: the same choices for a model with other weights."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rknn_legalize.errors import UsageError
from rknn_legalize.flow.job import Job
from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Choice, Plan, Precision, Remedy, Share, Tuning, Undoing
from rknn_legalize.targets import Target

_SHAPING_OPTIONS = ("deploy", "host_head", "host_tail", "optimize", "split_outputs", "nms")


def _premises(job: Job, target: Target) -> dict[str, Any]:
    """What a plan takes for granted. Its choices go by the names of nodes, so those count."""
    graph = job.source.model.graph
    nodes = [(node.op_type, node.name, *node.input, *node.output) for node in graph.node]
    ports = [(name, size.types[name].shape) for size in (job, *job.others) for name in size.inputs]
    weights = [(name, array.shape) for name, array in sorted(job.source.weights.items())]
    return {
        "platform": target.family,
        "precision": job.options.precision and target.precision,
        "model": hashlib.sha256(repr((nodes, ports, weights)).encode()).hexdigest(),
        "options": [name for name in _SHAPING_OPTIONS if getattr(job.options, name)],
    }


def recorded(job: Job, target: Target, plan: Plan) -> dict[str, Any]:
    """As JSON has it."""
    barred = [[*choice, reason] for choice, reason in plan.barred.items()]
    facts = {**vars(plan), "barred": barred, "premises": _premises(job, target)}
    facts |= {"tuning": asdict(plan.tuning), "precision": asdict(plan.precision)}
    return dict(json.loads(json.dumps(facts, default=sorted)))


def _restored(facts: dict[str, Any]) -> Plan:
    tuning, precision = facts["tuning"], facts["precision"]
    tuning |= {"gates": tuple(tuning["gates"]), "groups": tuple(map(tuple, tuning["groups"]))}
    precision |= {name: frozenset(precision[name]) for name in ("unfitted", "wide")}
    precision["ranges"] = {name: (low, high) for name, (low, high) in precision["ranges"].items()}
    facts["barred"] = {Choice(*choice): reason for *choice, reason in facts["barred"]}
    facts["remedies"] = tuple(Remedy(*each) for each in facts["remedies"])
    facts["undone"] = tuple(Undoing(tuple(map(tuple, e[0])), *e[1:]) for e in facts["undone"])
    facts["head"], facts["tail"] = Share(facts["head"]), Share(facts["tail"])
    facts["tuning"], facts["precision"] = Tuning(**tuning), Precision(**precision)
    return Plan(**facts)


def _mismatch(key: str, then: Any, now: Any) -> str:
    if key == "model":
        return "it is for a model with other nodes, names or shapes; only the weights may differ"
    if key == "options":
        flags = (f"--{name.replace('_', '-')}" for name in sorted({*then} ^ {*now}))
        return f"only one of the two runs has {' and '.join(flags)}"
    return f"its {key} is {then or 'free'}, and that of this run {now or 'is free'}"


def replayed(job: Job, target: Target, path: Path) -> Plan:
    try:
        facts = json.loads(path.read_bytes())["plan"]
        premises, plan = dict(facts.pop("premises")), _restored(facts)
    except OSError as error:
        raise UsageError(f"cannot read the plan {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{path} holds no plan: give the JSON report of a run that wrote a model"
        ) from None
    now = _premises(job, target)
    reasons = [_mismatch(k, premises.get(k, ()), now[k]) for k in now if premises.get(k) != now[k]]
    reasons += [f"it needs the rule {e.rule}" for e in plan.remedies if e.rule not in RULES]
    needs_data = plan.tuning.reads_data or plan.tuning.split or plan.approximate
    if (needs_data or plan.precision != Precision()) and job.options.data is None:
        reasons.append("it needs --data")
    if plan.precision != Precision() and not job.options.keeps_build:
        reasons.append("it chooses a build's precision, so it needs --rknn or --deploy")
    if reasons:
        raise UsageError(f"the plan in {path} does not suit this run: {reasons[0]}")
    return plan
