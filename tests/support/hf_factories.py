"""Tiny random transformers models, and a reference implementation of the copy head."""

import contextlib
import copy

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.utils._python_dispatch import TorchDispatchMode

from summ_ops.integrations import add_copy_head, use_fused_loss, use_window_attention
from tests.support.transformer_factories import BART_FIELDS, BOS, EOS, PAD, VOCAB_SIZE, randomize_weights


def make_hf_model(family, dtype=torch.float64, **fields):
    """T5 scales the input of its tied output layer. Version 1.1 does not, and its output layer is untied."""
    if family == "bart":
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**BART_FIELDS | fields))
    else:
        sizes = {"vocab_size": VOCAB_SIZE, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        ids = {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": BOS}
        config = transformers.T5Config(**sizes, **ids, dropout_rate=0.0, tie_word_embeddings=family == "t5", **fields)
        model = transformers.T5ForConditionalGeneration(config)
        if family != "t5":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return randomize_weights(model).to(dtype)


def add_trained_head(model):
    """Adds a copy head with peaked scores and a copy probability near 0.5."""
    randomize_weights(add_copy_head(model).copy_head, std=0.15)
    return model


def make_patched_model(family, dtype=torch.float64, **fields):
    """Returns a model with every patch that its family supports."""
    model = use_fused_loss(add_trained_head(make_hf_model(family, dtype, **fields)), label_smoothing=0.1)
    return use_window_attention(model, 3, max_positions=100, global_tokens=1) if family == "bart" else model


def make_tokenizer():
    words = ["<s>", "<pad>", "</s>", "<unk>", *(f"w{i}" for i in range(4, VOCAB_SIZE))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


class ReferenceMixture(torch.nn.Module):
    """The copy mixture in eager PyTorch, on an unpatched model and a copy of a head's weights."""

    def __init__(self, base, head):
        super().__init__()
        self.base, self.copy_head = base, copy.deepcopy(head)

    def forward(self, input_ids, attention_mask, **inputs):
        """Returns the log-probabilities of the mixture and of the vocabulary distribution."""
        output = self.base(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True, **inputs)
        hidden, source, head = output.decoder_hidden_states[-1], output.encoder_last_hidden_state, self.copy_head
        hidden = hidden / (hidden.square().mean(2, keepdim=True) + 1e-6).sqrt()
        bilinear_form = torch.eye(hidden.shape[2]) + 4 * head.query_weight
        scores = torch.einsum(
            "bte,fe,bsf->bts", hidden, bilinear_form, source / source.square().sum(2, keepdim=True).sqrt()
        )
        attention = scores.masked_fill(~attention_mask[:, None], -torch.inf).softmax(2)
        copy_probs = attention @ torch.nn.functional.one_hot(input_ids, output.logits.shape[2]).to(attention)
        gate = (hidden @ head.gate_weight.T + head.gate_bias).sigmoid()
        return (gate * output.logits.softmax(2) + (1 - gate) * copy_probs).log(), output.logits.log_softmax(2)

    def compute_loss(self, labels, label_smoothing=0.0, **inputs):
        log_probs, vocabulary_log_probs = self(labels=labels, **inputs)
        likelihood = log_probs.gather(2, labels.clamp(min=0)[..., None])[..., 0]
        return -((1 - label_smoothing) * likelihood + label_smoothing * vocabulary_log_probs.mean(2))[
            labels != -100
        ].mean()


def compute_gradients(model, loss):
    parameters = {name.removeprefix("base."): parameter for name, parameter in model.named_parameters()}
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


@contextlib.contextmanager
def record_operators():
    """Yields a list to which the name of each dispatched summ_ops operator is appended."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "summ_ops":
                names.append(operator.overloadpacket.__name__)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        yield names
