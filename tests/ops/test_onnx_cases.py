"""ONNX's own node cases, read from the onnx package."""

import importlib

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import jaxops
from tests.ops.cases import run_onnx_lstm


def run_top_k(inputs, attributes):
    options = {name: value for name, value in attributes.items() if name != "sorted"}
    return jaxops.top_k(inputs["X"], inputs["K"].item(), **options)


RUNNERS = {
    "Clip": lambda inputs, _: [jaxops.clamp(*map(inputs.get, ("input", "min", "max")))],
    "LSTM": lambda inputs, attributes: run_onnx_lstm(jaxops, inputs, attributes),
    "NonZero": lambda inputs, _: jaxops.nonzero(inputs["X"])[:1],
    "TopK": run_top_k,
}


def collect():
    """`collect_testcases` would take many seconds to make the cases of every other op too."""
    for op in RUNNERS:
        importlib.import_module(f"{node_cases.__name__}.{op.lower()}")
    graphs = [(case, case.model.graph.node) for case in node_cases._NodeTestCases]
    return [case for case, nodes in graphs if len(nodes) == 1 and nodes[0].op_type in RUNNERS]


CASES = collect()


def test_every_op_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(RUNNERS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case, x64):
    [node], [(values, expected)] = case.model.graph.node, case.data_sets
    formals = zip(onnx.defs.get_schema(node.op_type).inputs, node.input, strict=False)
    inputs = dict(zip([formal.name for formal, name in formals if name], values, strict=True))
    attributes = {
        a.name: a.s.decode() or onnx.helper.get_attribute_value(a) for a in node.attribute
    }
    results = RUNNERS[node.op_type](inputs, attributes)
    named = [result for result, name in zip(results, node.output, strict=False) if name]
    for result, output in zip(named, expected, strict=True):
        assert result.shape == output.shape
        np.testing.assert_allclose(result, output, rtol=1e-5, atol=1e-7)
