import numpy as np
import pytest

import gearline

torch = pytest.importorskip("torch")

from gearline.pytorch.exporting import export_module  # noqa: E402


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = torch.nn.Embedding(300, 16), torch.nn.Linear(16, 300)
        self.head.weight = self.words.weight
        torch.nn.init.zeros_(self.head.bias)
        self.unused, self.drop = torch.nn.Linear(2, 2), torch.nn.Dropout(0.5)
        self.register_buffer("scale", torch.full((16,), 0.5), persistent=False)

    def forward(self, Ids, shift=0.0, extra=None):  # noqa: N803
        hidden = self.drop(self.words(Ids) * self.scale + shift)
        return {"logits": self.head(hidden), "mul": hidden, "again": hidden, "nothing": extra}


def test_names_are_those_of_the_module():
    module, ids = Tied().eval(), torch.tensor([[1, 2, 3]])
    source = export_module(module, {"shift": 1.0, "Ids": ids}, {"Ids": {0: "batch", 1: "length"}}).source
    graph = source.model.graph
    assert {tensor.name for tensor in graph.initializer} == {"words.weight", "head.bias", "scale"}
    assert [value.name for value in graph.output] == ["logits", "mul", "again"]
    model = gearline.compile(source)
    assert [(value.name, value.shape) for value in model.inputs] == [("Ids", ("batch", "length"))]
    ids = torch.randint(300, (3, 5))
    np.testing.assert_allclose(model.run({"Ids": ids})["logits"], module(ids, 1.0)["logits"].detach(), atol=1e-5)


def test_training_mode_is_kept():
    module = Tied()
    graph = export_module(module, (torch.tensor([[1, 2, 3]]),)).source.model.graph
    assert "Dropout" in {node.op_type for node in graph.node}
    assert module.drop.training
