"""An Inspect evaluation whose samples each get a capsule. A mock model stands in for a real one."""

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def reply(messages, *_):
    if messages[-1].role == "tool":
        return ModelOutput.from_content("mock", messages[-1].text)
    return ModelOutput.for_tool_call("mock", "bash", {"command": "wc -l <data.txt"})


samples = [Sample("Count the lines of data.txt.", target=str(n), files={"data.txt": "line\n" * n}) for n in (17, 42)]
task = Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox="capsule")
(log,) = eval(task, get_model("mockllm/model", custom_outputs=reply), display="none")
print("accuracy", log.results.scores[0].metrics["accuracy"].value if log.results else log.error)
