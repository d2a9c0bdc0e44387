"""Stacks of services from compose files."""

from .blocking_stack import Stack
from .loading import Project, load_project
from .stack import AsyncStack, ServiceFailed

__all__ = ["AsyncStack", "Project", "ServiceFailed", "Stack", "load_project"]
