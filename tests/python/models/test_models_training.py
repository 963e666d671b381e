"""Fine-tuning a loaded model with `Trainer`, whole or through LoRA."""

import pytest
import torch
import transformers

import spmul
import tiny_models as tiny
from packed_models import assert_identical, packed, packed_layers, tensors_in
from spmul import models
from spmul.torch import sparsify


def trainer(model, folder, device="cpu", **options):
    settings = {"max_steps": 4, "learning_rate": 1e-2, "weight_decay": 0.1, "save_strategy": "no"} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=device == "cpu", disable_tqdm=True, **settings)
    data = [{"input_ids": row, "labels": row} for row in tiny.inputs(model).cpu()]
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def weights_of(model):
    return {name: layer.to_dense().cpu() for name, layer in packed_layers(model).items()}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_training_keeps_the_masks_and_its_folders_reopen(tmp_path, family, device):
    model = models.load(tiny.save(packed(family), tmp_path / "source"), trainable=True, device=device)
    before = weights_of(model)
    run = trainer(model, tmp_path / "run", device, save_strategy="steps", save_steps=2)
    run.train()
    run.save_model(tmp_path / "tuned")
    for name, weight in weights_of(model).items():
        assert torch.equal(weight != 0, before[name] != 0) and not torch.equal(weight, before[name])

    resumed = models.load(tmp_path / "source", trainable=True, device=device)
    trainer(resumed, tmp_path / "again", device).train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    torch.testing.assert_close(weights_of(resumed), weights_of(model), atol=1e-3, rtol=0)
    sparsify(model.cpu())
    for folder in ("tuned", "run/checkpoint-4"):
        assert_identical(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder), model)


def test_a_frozen_model_is_evaluated_but_not_trained(tmp_path):
    for model in (packed("llama").requires_grad_(), models.load(tiny.save(packed("llama"), tmp_path))):
        assert trainer(model, tmp_path).evaluate()["eval_loss"] > 0
        with pytest.raises(spmul.ArgumentError, match=r"trainable=True.*LoRA"):
            trainer(model, tmp_path).train()


def test_quantized_layers_say_that_they_train_in_the_models_type(tmp_path):
    with pytest.warns(UserWarning, match="14 quantized layers train"):
        model = models.load(tiny.save(packed("llama", "4-bit"), tmp_path), trainable=True)
    assert all(layer.trainable for layer in packed_layers(model).values())
    torch.testing.assert_close(weights_of(model), weights_of(packed("llama", "4-bit")), atol=0, rtol=0)


def test_a_folder_with_no_pruned_layer_says_so(tmp_path):
    with pytest.warns(UserWarning, match="has no 2:4 layer"):
        assert not packed_layers(models.load(tiny.save(tiny.make("llama"), tmp_path)))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")
@pytest.mark.parametrize(
    ("family", "form", "count"), [("llama", "plain", 14), ("llama", "4-bit", 14), ("gpt2", "int8", 8)]
)
def test_lora_trains_saves_and_loads(tmp_path, family, form, count, device):
    peft = pytest.importorskip("peft")
    source = tiny.save(packed(family, form), tmp_path / "source")
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(source, device_map=device),
        peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    assert len(model.targeted_module_names) == count
    run = trainer(model, tmp_path / "run", device, gradient_checkpointing=True)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before - 0.05
    run.save_model(tmp_path / "adapter")
    expected = tiny.logits(model.eval())
    for again in (
        peft.PeftModel.from_pretrained(models.load(source, device=device), tmp_path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", device_map=device),
    ):
        torch.testing.assert_close(tiny.logits(again), expected)
    ids = torch.tensor([tiny.tokenizer()("Hi")["input_ids"]], device=device)
    text = tiny.tokenizer().decode(model.generate(ids, max_new_tokens=5)[0, 2:], skip_special_tokens=True)
    assert "".join(models.generate(model, "Hi", max_new_tokens=5)) == text


def test_a_checkpoint_under_its_published_names_loads_as_trainer_loads_it(tmp_path):
    source, target = packed("vit"), packed("vit")
    for layer in packed_layers(source).values():
        layer.weight.data.neg_()
    source.save_pretrained(tmp_path)
    assert target.load_state_dict(tensors_in(tmp_path), False).unexpected_keys == []
    assert_identical(target, source)


def test_a_new_head_for_another_task(tmp_path):
    packed("bert").save_pretrained(tmp_path)
    for load in (models.load, transformers.AutoModelForSequenceClassification.from_pretrained):
        with pytest.raises((spmul.FormatError, RuntimeError), match=r"classifier|mismatch"):
            load(tmp_path, num_labels=5)
        head = load(tmp_path, num_labels=5, ignore_mismatched_sizes=True).classifier.weight
        assert head.shape == (5, 32) and 0 < head.std() < 1
