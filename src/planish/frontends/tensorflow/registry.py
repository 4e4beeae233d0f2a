"""TensorFlow's operators. An attribute that is a type or a function arrives as its name."""

from planish.frontends.dataflow.registry import Registry

REGISTRY = Registry("tensorflow", joins=["Merge"])
operator, family = REGISTRY.operator, REGISTRY.family
