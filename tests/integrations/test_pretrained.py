import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from summ_ops.integrations import add_copy_head, from_pretrained, use_window_attention

pytestmark = pytest.mark.download
TEXT = (
    "The town council of Harwick voted on Tuesday to close the old stone bridge for repairs. Engineers found cracks in "
    "two of its five arches after the winter floods. The work will take nine months and cost four million pounds. "
    "Until it is done, drivers must use the ring road, and a free ferry will carry walkers across the river."
)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"])
@torch.no_grad()
def test_patches_preserve_a_pretrained_summary(name, tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer(TEXT if "bart" in name else f"summarize: {TEXT}", return_tensors="pt")
    options = {"num_beams": 2, "min_length": 10, "max_length": 20}
    summary = model.generate(**inputs, **options)
    labels = summary[:, 1:].contiguous()
    before = model(**inputs, labels=labels)

    add_copy_head(model)
    if "bart" in name:
        use_window_attention(model, 256, max_positions=16_384)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXT) == tokenizer(TEXT)
    assert model(**inputs, labels=labels).loss < before.loss + 0.019
    assert torch.equal(model.generate(**inputs, **options), summary)
    model.config.copying = False
    assert (model(**inputs, labels=labels).logits - before.logits).abs().max() < 1e-4


def test_head_learns_at_a_fine_tuning_learning_rate():
    """The rest of the model is frozen, and the target is every third word of the source, backwards."""
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = add_copy_head(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").requires_grad_(False))
    inputs = tokenizer(TEXT, text_target=" ".join(TEXT.split()[::-3]), return_tensors="pt")
    inputs["encoder_outputs"] = model.get_encoder()(inputs.input_ids)
    optimizer, losses = torch.optim.Adam(model.copy_head.parameters(), lr=1e-4), []
    for _ in range(50):
        losses.append(model(**inputs).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2


@torch.no_grad()
def test_attn_implementation_preserves_a_pretrained_continuation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs = AutoTokenizer.from_pretrained(name, padding_side="left")(
        [TEXT, TEXT[:40]], padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="summ_ops", dtype=torch.float32)
    actual = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    model.set_attn_implementation("eager")
    assert torch.equal(actual, model.generate(**inputs, max_new_tokens=8, do_sample=False))
