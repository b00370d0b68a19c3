"""Training of PyTorch modules, against PyTorch and PEFT themselves."""

import copy

import numpy as np
import onnxruntime
import pytest

import gearline
from gearline.target import find_target
from gearline.train import SGD, AdamW, LoRA, Trainer

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

STEPS = 50
ANY_BATCH = ({0: "batch"},)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trainer_of(module, example, **options):
    options = {"loss": "cross_entropy", "optimizer": AdamW(0.003, weight_decay=0.1), "threads": 1, **options}
    return Trainer(module, example_inputs=(example,), **{"dynamic_shapes": ANY_BATCH, "seed": 0, **options})


def batches_of(make, classes):
    return [{"x": (x := make(size)), "labels": classes(x)} for size in (6, 6, 6, 5, 4)] * (STEPS // 5)


def pytorch_losses(module, batches, optimizer=None):
    optimizer, losses = optimizer or torch.optim.AdamW(module.parameters(), 0.003, weight_decay=0.1), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := functional.cross_entropy(module(batch["x"]).flatten(0, -2), batch["labels"].flatten())).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_close(x, y, tolerance=1e-4):
    np.testing.assert_allclose(*(np.asarray(z.detach()) if torch.is_tensor(z) else z for z in (x, y)), 0, tolerance)


class Words(nn.Module):
    """A language model with all that an export alone would get wrong."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 16, padding_idx=0), nn.Linear(16, 20)
        self.query, self.key, self.value, self.teacher, self.unused = (nn.Linear(16, 16) for _ in range(5))
        self.first, self.second, self.drop = nn.LayerNorm(16), nn.LayerNorm(16), nn.Dropout(0.5).eval()
        self.head.weight = self.words.weight
        nn.init.zeros_(self.head.bias)
        self.key.requires_grad_(False)

    def forward(self, x):
        h = self.first(self.words(x))
        with torch.no_grad():
            hint = self.teacher(h)[..., :1]
        q, k, v = (layer(h).unsqueeze(1) for layer in (self.query, self.key, self.value))
        h = h + functional.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1) * h.detach().sigmoid()
        return self.head(self.drop(self.second(h * hint.cos())))


def texts():
    return batches_of(lambda size: torch.randint(20, (size, 7)), lambda x: x.roll(1, 1))


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4, momentum=0.3)
        self.fixed, self.stateless = nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4, track_running_stats=False)
        self.pre_head, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        h = self.norm(self.fixed(self.norm(self.conv(x)).tanh()).sin())
        return self.head(self.pre_head(self.stateless(h.tanh()).tanh().mean((2, 3))))


def pictures():
    return batches_of(lambda size: torch.randn(size, 2, 6, 6), lambda x: x[:, 0, 0, :3].argmax(1))


@pytest.mark.parametrize(("kind", "data"), [(Words, texts), (Pictures, pictures)])
def test_follows_pytorch_and_loads_back(kind, data, tmp_path):
    module, batches = kind(), data()
    twin, before, x = copy.deepcopy(module), copy.deepcopy(module.state_dict()), batches[0]["x"]
    trainer = trainer_of(module, x)
    assert_close(trainer.fit(batches)["loss"], pytorch_losses(twin, batches))
    assert set(trainer.trainable) == {name for name, p in twin.named_parameters() if p.grad is not None}
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    module.load_state_dict(state := trainer.state_dict(), strict=True)
    torch.testing.assert_close(state, twin.state_dict(), rtol=0, atol=1e-4)
    trainer.export(tmp_path / "m.onnx")
    assert_close(trainer.evaluator().run({"x": x})["output"], wanted := module.eval()(x))
    assert_close(onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})[0], wanted)


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.elements, self.channels = nn.Parameter(torch.ones(1)), nn.Dropout(0.5), nn.Dropout1d(0.75)
        self.resting, self.aid = nn.Dropout(0.9).eval(), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        x = x * self.scale + (self.aid if self.training else 0)
        attended = functional.scaled_dot_product_attention(*[x[:, None, :1]] * 3, dropout_p=0.2 * self.training)
        return (
            torch.stack([part(x)[:, 0] for part in (self.elements, self.channels, self.resting)] + [attended[:, 0, 0]])
            ** 2
        )


def test_dropout_follows_each_modules_mode():
    x = torch.ones(4000, 2, 2)
    trainer = trainer_of(Drops(), x, loss="output", optimizer=SGD(0), summaries=["output"])
    assert len(set(trainer.fit([{"x": x}] * 2)["loss"])) == 2
    np.testing.assert_allclose(trainer.summaries["output"].mean((1, 2)), [2, 4, 1, 1.25], rtol=0.08)
    assert (trainer.evaluator().run({"x": x})["output"] == 1).all()


@pytest.mark.parametrize(
    ("kind", "data", "targets", "whole"),
    [(Words, texts, ["query", "value"], []), (Pictures, pictures, ["conv"], ["head.*", "pre_head.*", "norm.*"])],
)
def test_lora_follows_peft_and_peft_loads_it(kind, data, targets, whole, tmp_path):
    peft = pytest.importorskip("peft")
    module, batches = kind(), data()
    base, x = copy.deepcopy(module), batches[0]["x"]
    trainer = trainer_of(module, x, lora=LoRA(rank=2, alpha=6, targets=targets), trainable=whole or None)

    def loaded(**options):
        trainer.save_adapter(tmp_path / "adapter")
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter", **options)

    twin = loaded(is_trainable=True)
    assert_close(trainer.fit(batches)["loss"], pytorch_losses(twin, batches))
    for _ in range(2):  # the second time must not merge into what the first has merged
        module.load_state_dict(trainer.state_dict())
    assert_close(module.eval()(x), wanted := twin.eval()(x))
    assert_close(loaded()(x), wanted)


def test_a_base_in_16_bits_that_is_rounded_to_4_merges_into_the_original():
    module = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 16)).bfloat16()
    x, labels = torch.randn(8, 64).bfloat16(), torch.arange(8)
    trainer = trainer_of(module, x, lora=LoRA(rank=4, alpha=8, targets=["0"]), weights="int4", precision="bf16")
    losses = trainer.fit([{"input": x, "labels": labels}] * 20)["loss"]
    assert losses[0] == pytest.approx(functional.cross_entropy(module(x).float(), labels).item(), abs=0.02)
    assert losses[-1] < 0.9 * losses[0]
    down, up = (torch.tensor(trainer.variables[name]) for name in trainer.trainable)
    wanted = module.state_dict() | {"0.weight": (module[0].weight + 2 * up @ down).bfloat16()}
    torch.testing.assert_close(trainer.state_dict(), wanted, rtol=0.008, atol=0)


def test_bfloat16_products_keep_updates_that_bfloat16_would_lose():
    module = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32))
    batches = batches_of(lambda size: torch.randn(8 * size, 64), lambda x: x[:, :32].argmax(1))
    trainer = trainer_of(module, batches[0]["x"], precision="bf16", optimizer=SGD(1e-4))
    losses = trainer.fit({"input": batch["x"], "labels": batch["labels"]} for batch in batches)["loss"]
    before = module[0].weight.detach().clone()
    assert_close(losses, pytorch_losses(module, batches, torch.optim.SGD(module.parameters(), 1e-4)), 2e-3)
    change, wanted = trainer.state_dict()["0.weight"] - before, module[0].weight - before
    assert (change - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(("precision", "itemsize", "bound"), [("f32", 4, 1e-4), ("bf16", 2, 2e-2)])
def test_a_convolutional_layer_keeps_two_images_for_its_gradients(precision, itemsize, bound):
    def layer():
        return [nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 1, 1)]

    module = nn.Sequential(*(x for _ in range(8) for x in layer()), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batches = [{"x": torch.randn(4, 16, 64, 64), "labels": torch.arange(4)}] * 3
    trainer = trainer_of(module, batches[0]["x"], precision=precision, optimizer=SGD(1e-3), threads=1)
    losses = trainer.fit({"input": batch["x"], "labels": batch["labels"]} for batch in batches)["loss"]
    assert_close(losses, pytorch_losses(module, batches, torch.optim.SGD(module.parameters(), 1e-3)), bound)
    itemsize = itemsize if "bfloat16" in find_target("host").dots else 4
    kept, passing = 8 * (2 * itemsize + 1), 5 * 4  # bytes for each element of an image. One is the pool's choice.
    assert trainer._executor.arena_bytes({"steps": 1, "batch": 4}) < batches[0]["x"].numel() * (kept + passing)


class Biased(nn.Module):
    """Attends with a bias that is trained, and computes its own smoothed loss."""

    def __init__(self):
        super().__init__()
        self.bias, self.project = nn.Parameter(torch.randn(1, 2, 3, 3)), nn.Linear(8, 8)

    def forward(self, x, labels):
        heads = self.project(x).view(-1, 3, 2, 4).transpose(1, 2)
        for bias in self.bias, self.bias.detach():
            heads = functional.scaled_dot_product_attention(heads, heads, heads, bias)
        scores = heads.transpose(1, 2).contiguous().view(-1, 24)
        return {"loss": functional.cross_entropy(scores, labels, label_smoothing=0.2)}


def test_a_module_with_its_own_loss():
    module, batch = Biased(), {"x": torch.randn(4, 3, 8), "labels": torch.tensor([0, 23, -100, 7])}
    trainer = Trainer(module, example_inputs=batch, loss="loss", optimizer=SGD(1), threads=1)
    (loss := module(**batch)["loss"]).backward()
    assert trainer.step(batch)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, parameter in module.named_parameters():
        assert_close(trainer.variables[name], parameter - parameter.grad, 1e-5)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, gradient: -gradient)


class Odd(nn.Linear):
    def __init__(self, after):
        super().__init__(3, 3)
        self.after, self.seen = after, nn.Buffer(torch.zeros(1))

    def forward(self, x):
        return self.after(self, super().forward(x))


@pytest.mark.parametrize(
    ("after", "text"),
    [
        (lambda _, y: Reversed.apply(y), "gradients of its own.*autograd function Reversed"),
        (lambda module, y: y * module.seen.add_(1), r"forward changes \['seen'\]"),
    ],
)
def test_what_an_export_would_lose_is_refused(after, text):
    with pytest.raises(gearline.Unsupported, match=text):
        trainer_of(Odd(after), torch.ones(2, 3))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"lora": LoRA(targets=["query", "q_proj"])}, gearline.InvalidOption, "'q_proj' matches no"),
        ({"lora": LoRA(targets=["words"])}, gearline.InvalidOption, "'words' matches no linear"),
        ({"lora": LoRA(targets=["head"])}, gearline.Unsupported, "'head' has a tied weight"),
        ({"lora": {"r": 8}}, gearline.InvalidOption, "lora must be a LoRA"),
        ({"frozen": ["heat.*"]}, gearline.InvalidOption, "frozen names"),
    ],
)
def test_bad_choices(options, error, text):
    with pytest.raises(error, match=text):
        trainer_of(Words(), torch.ones(2, 3, dtype=torch.int64), **options)


def test_a_file_says_what_its_export_has_lost(tmp_path):
    layers = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm(4), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(12, 2)).eval()
    nn.init.zeros_(module[6].bias)
    torch.onnx.export(module, (torch.ones(2, 3, 4),), tmp_path / "m.onnx", verbose=False)
    with pytest.warns(UserWarning, match=r"untrainable.*: '1.weight', '1.bias', '6.bias'\. .*PyTorch module"):
        Trainer(tmp_path / "m.onnx", loss="cross_entropy", optimizer=SGD(0.1), threads=1)
