"""Each verifier refuses a program that is broken in its way."""

from dataclasses import replace

import pytest
from harness import meta
from verifiers import verify_domain, verify_nest, verify_node, verify_steps

import tfuse
from tfuse.sched.nest import Block


@pytest.fixture(scope="module")
def program():
    (plan,) = tfuse.explain(lambda x: tfuse.cut(x.softmax(1)).t() * 2, meta(64, 1 << 17)).plans
    return plan._program


@pytest.fixture
def nest(program):
    return program.steps[0].scheduled[0].domains[0][0].nest


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"shape": (64, 2)}, "should have the shape"), ({"attr": "add"}, "needs a"), ({"args": ()}, "0 arguments")],
)
def test_a_node_that_does_not_fit_its_op(program, change, complaint):
    fold = next(node for node in program.graph.nodes if node.op == "fold")
    with pytest.raises(AssertionError, match=complaint):
        verify_node(replace(fold, **change))


def test_a_domain_that_lacks_an_axis(nest):
    domain = nest.schedule.domain
    with pytest.raises(AssertionError, match="its domain lacks"):
        verify_domain(replace(domain, axes=domain.axes[1:]))


def test_a_nest_whose_values_are_out_of_place(nest):
    with pytest.raises(AssertionError, match="precedes what it needs"):
        verify_nest(replace(nest, body=Block(None, nest.body.steps[::-1])))
    with pytest.raises(AssertionError, match="outside its loops"):
        verify_nest(replace(nest, grid=()))


def test_steps_that_are_out_of_order(program):
    with pytest.raises(AssertionError, match="are made before"):
        verify_steps(program.steps[::-1], program.graph.inputs, ())
    with pytest.raises(AssertionError, match="nothing makes"):
        verify_steps(program.steps[:1], program.graph.inputs, program.graph.outputs)
