"""Sorting the functions of a bundle into variants, and checking that they can share one entry."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from cute.compiler.compiled import CompiledFunction
from cute.dialects.targets.host.exported.drivers import DRIVERS
from cute.dialects.targets.host.exported.signature import is_float
from cute.errors import ArgumentError
from cute.export.interface import interface_of, relations_of
from cute.runtime.dlpack import DEVICE_TYPES
from cute.runtime.outputs import with_largest_workspace
from cute.runtime.variants import Description, specificity, summary


class Group(NamedTuple):
    """The functions of one variant, from the oldest architecture to the newest."""

    description: Description
    functions: list[CompiledFunction]


def _device_of(function: CompiledFunction, stated: str | None) -> str:
    gpu = DRIVERS[function._program.target.vendor].device
    if stated not in (None, "cpu", gpu):
        raise ArgumentError(
            f"a function that is compiled for {function.arch} cannot run on {stated!r}",
            fix=f'export it for "{gpu}".',
        )
    return stated or (gpu if function._program.exports_for_gpu else "cpu")


def _with_devices(compiled: Any, device: str | None) -> list[tuple[CompiledFunction, str]]:
    found = []
    for stated, given in compiled.items() if isinstance(compiled, dict) else [(device, compiled)]:
        if stated not in (None, *DEVICE_TYPES) or device not in (None, stated):
            raise ArgumentError(
                f"cannot export for the device {stated!r:.80}",
                fix='pass "cuda", "rocm" or "cpu", as `device` or as the keys of a dict.',
            )
        found += [
            (each, stated) for each in (given if isinstance(given, list | tuple) else [given])
        ]
    if not found or not all(isinstance(each, CompiledFunction) for each, _ in found):
        raise ArgumentError(
            f"cannot export {compiled!r:.100}",
            fix="pass what cute.compile returns, or a list of those.",
        )
    placed = [(each, _device_of(each, stated)) for each, stated in found]
    if len(gpus := {place for _, place in placed} - {"cpu"}) > 1:
        raise ArgumentError(
            f"one bundle cannot have code for both {' and '.join(sorted(gpus))}",
            fix="export each vendor's functions under a name of its own.",
        )
    return placed


def _shared_part(argument: dict[str, Any]) -> dict[str, Any]:
    """What every variant must agree on. Only tensors select one."""
    if argument["kind"] == "tensor":
        return {key: argument[key] for key in ("name", "kind", "written")}
    if argument["kind"] == "scalar" and argument["dtype"] != "u64":
        return argument | {"dtype": "f64" if is_float(argument["dtype"]) else "i64"}
    return argument


def _outline(interface: dict[str, Any]) -> dict[str, Any]:
    return interface | {
        "arguments": list(map(_shared_part, interface["arguments"])),
        "outputs": [[x["position"], x["is_workspace"]] for x in interface["outputs"]],
    }


def _add_workspaces(interfaces: Sequence[dict[str, Any]]) -> None:
    """If any function has a workspace, which is its last argument, give the others an empty one."""
    lacking = [x for x in interfaces if not any(each["is_workspace"] for each in x["outputs"])]
    if model := next((each for each in interfaces if each not in lacking), None):
        for each in lacking:
            empty = {"position": len(each["arguments"]), "shape": [0]}
            each["outputs"].append(model["outputs"][-1] | empty)
            each["arguments"].append(dict(model["arguments"][-1]))


def _reconcile(interfaces: Sequence[dict[str, Any]]) -> None:
    """Make the interfaces agree where they may differ, or refuse them."""
    for arguments in zip(*(each["arguments"] for each in interfaces), strict=False):
        if any(each.get("written") for each in arguments):
            for each in arguments:
                each["written"] = True
    # If compile-time values differ, as tuned tile sizes do, a call must omit them.
    if any(each["parameters"] != interfaces[0]["parameters"] for each in interfaces):
        for each in interfaces:
            each["parameters"] = [x for x in each["parameters"] if not x["left_out"]]
    first, *others = map(_outline, interfaces)
    for index, other in enumerate(others, 1):
        for key, value in first.items():
            if other[key] != value:
                raise ArgumentError(
                    f"the functions 0 and {index} of the list differ in their {key}\n"
                    f"{value!s:.1000}\n{other[key]!s:.1000}",
                    fix="compile them all with the same run-time parameters and the same out_idx.",
                )


def _selector(variant: Description) -> str:
    """Text that is equal for two variants if a caller's tensors cannot tell them apart."""
    results = {each["position"] for each in variant["outputs"]}
    arguments = enumerate(variant["arguments"])
    return json.dumps(
        [
            variant["device"],
            [each for at, each in arguments if each["kind"] == "tensor" and at not in results],
            [each for each in variant["equal"] if not results & {each[0], each[2]}],
            [each for each in variant["compact"].items() if int(each[0]) not in results],
        ]
    )


def _without_workspace(variant: Description) -> Description:
    return variant | {"outputs": [each for each in variant["outputs"] if not each["is_workspace"]]}


def _add(group: Group, description: Description, function: CompiledFunction) -> None:
    is_for_cpu = description["device"] == "cpu"
    is_repeated = is_for_cpu or function.arch in [each.arch for each in group.functions]
    alternatives = [group.description["outputs"], description["outputs"]]
    group.description["outputs"] = with_largest_workspace(alternatives)
    is_alike = _without_workspace(description) == _without_workspace(group.description)
    if group.functions and (is_repeated or not is_alike):
        places = ["the CPU" if is_for_cpu else x.arch for x in (*group.functions, function)]
        raise ArgumentError(
            f"no call could choose among the functions for {', '.join(places)}, which take "
            f"{summary(description | {'architectures': {}})}",
            fix="keep one for each architecture, with the same scalars and results; "
            "give other functions names of their own.",
        )
    group.functions.append(function)
    group.functions.sort(key=lambda each: (each._program.target.generation, each.arch))


def variants_of(compiled: Any, device: str | None) -> tuple[dict[str, Any], list[Group]]:
    """The bundle's "signature", and its variants in the order in which a call tries them."""
    functions = _with_devices(compiled, device)
    interfaces, groups = [interface_of(each) for each, _ in functions], dict[str, Group]()
    _add_workspaces(interfaces)
    _reconcile(interfaces)
    for (function, place), interface in zip(functions, interfaces, strict=True):
        description = {
            "device": place,
            "arguments": interface["arguments"],
            "outputs": interface["outputs"],
            **relations_of(function),
        }
        _add(
            groups.setdefault(_selector(description), Group(description, [])), description, function
        )
    common = interfaces[0] | {"outputs": next(iter(groups.values())).description["outputs"]}
    if len(groups) > 1:
        common = common | {"arguments": _outline(common)["arguments"]}
        if all(each["kind"] != "tensor" for each in common["arguments"]):
            raise ArgumentError(
                "a bundle for both the CPU and a GPU needs a tensor argument to choose by",
                fix="export the functions under different names.",
            )
    return common, sorted(groups.values(), key=lambda x: specificity(x.description), reverse=True)
