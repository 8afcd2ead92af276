"""Problems and PyTorch baselines for `attention_decoder`, `PointerGenerator` and `Seq2Seq`."""

import functools

import torch
import torch.nn.functional as F

import summ_ops
from benchmarks import baselines
from benchmarks.harness import inputs
from benchmarks.harness.cases import DEVICE, Problem
from benchmarks.harness.roofline import (
    count_additive_attention_work,
    count_linear_work,
    count_loss_work,
    count_matrix_weights,
)
from summ_ops.recipes import eager

PAPER_SHAPE = "B16 T100 S400 E128 H256 V50000"
SHORT_SHAPE = "B32 T16 S200 E128 H128 V10000"
WIDE_SHAPE = "B6 T8 S48 E96 H160 V4000"
DECODER_SHAPE = "B16 T100 S400 E128 H256"
CHUNK_STEPS = 10


def create_model_problem(model_class, row):
    """The forward and backward pass of one training step. `row.options` holds fields of the model's config."""
    B, T, S, E, H, V = row.get_sizes("BTSEHV")
    model = model_class(model_class.config_class(vocab_size=V, embedding_size=E, hidden_size=H, **row.options))
    inputs.sharpen_attention(model.attention)
    mask = inputs.make_length_mask(B, S, row.ragged)
    input_ids = inputs.make_source_ids(B, S, V, mask, extended=model.copies)
    labels = inputs.make_target_ids(input_ids, T, V, row.ragged)

    target_lengths = (labels != inputs.IGNORE_INDEX).sum(1)
    token_count, position_count = int(target_lengths.sum()), inputs.count_valid(mask, B * S)
    pair_count = token_count * S if mask is None else int(target_lengths @ mask.sum(1))
    source_weight_count = count_matrix_weights(model.encoder, model.attention.key_projection)
    target_weight_count = count_matrix_weights(model.decoder, model.attention.query_projection, model.output)
    target_weight_count += count_matrix_weights(model.feed) if model.config.input_feeding else 0
    return Problem(
        {"model": model, "input_ids": input_ids, "attention_mask": mask, "labels": labels},
        function=lambda model, **batch: model(**batch).loss,
        create_baseline=EagerModel,
        create_reduce_overhead_baseline=ChunkedModel if model.config.input_feeding and model.copies else None,
        token_count=token_count,
        work=count_linear_work(position_count, source_weight_count, True)
        + count_linear_work(token_count, target_weight_count, True)
        + count_additive_attention_work(pair_count, 2 * H, 2 * H, backward=True)
        + count_loss_work(token_count, H, V, True),
    )


def compute_vocabulary_loss(hidden, weight, bias, labels):
    return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, 1), labels.flatten())


class EagerModel:
    """Computes a model's loss from its weights with PyTorch operators only.

    Only the recurrence is in the loop. The output layers are batched over time, and the loss gathers only the target.
    """

    def __init__(self, compile):
        self.prepare_attention = baselines.create_stepwise_attention(compile)
        self.scan_attention = baselines.create_coverage_attention(compile)
        self.copy_loss = compile(eager.copy_loss)
        self.compute_vocabulary_loss = compile(compute_vocabulary_loss)

    def __call__(self, **batch):
        with summ_ops.backend("reference"):  # otherwise the model's layers run summ_ops kernels
            return self.compute_loss(**batch)

    def compute_loss(self, model, input_ids, attention_mask, labels):
        config, head, valid = model.config, model.head, labels != inputs.IGNORE_INDEX
        decoder_input_ids = F.pad(
            labels.where(valid, config.pad_token_id), (1, -1), value=config.decoder_start_token_id
        )
        ids = torch.cat([input_ids, decoder_input_ids], 1)  # a single lookup allocates a single [V,E] gradient
        embedded = model.embedding(ids.where(ids < config.vocab_size, config.unk_token_id))
        source, target = embedded.split([input_ids.shape[1], labels.shape[1]], 1)

        encoded, hidden, cell = self.encode_source(model.encoder, source, attention_mask)
        state = model.initial_hidden(hidden).relu(), model.initial_cell(cell).relu()
        decode = self.decode_with_feeding if config.input_feeding else self.decode_without_feeding
        merged, query, context, scores, coverage_loss = decode(model, target, encoded, attention_mask, *state)
        output = model.output(torch.cat([query[..., -config.hidden_size :], context], 2))

        vocabulary = output, head.vocabulary.weight, head.vocabulary.bias
        if not model.copies:
            return self.compute_vocabulary_loss(*vocabulary, labels)
        gate = head.gate(torch.cat([context, query, merged], 2))[..., 0]
        loss = self.copy_loss(*vocabulary, scores, input_ids, labels, gate=gate, source_mask=attention_mask)
        if config.coverage:
            loss = loss + config.coverage_loss_weight * (coverage_loss * valid).sum() / valid.sum()
        return loss

    @staticmethod
    def encode_source(encoder, source, mask):
        """Calls `torch.lstm` once if there is no padding, and otherwise the encoder's reference path."""
        if mask is not None:
            return encoder(source, mask)
        zeros = source.new_zeros(2, len(source), encoder.left_to_right.hidden_weight.shape[1])
        encoded, hidden, cell = run_fused_lstm([encoder.left_to_right, encoder.right_to_left], source, zeros, zeros)
        return encoded, torch.cat(list(hidden), 1), torch.cat(list(cell), 1)

    def decode_with_feeding(self, model, target, encoded, mask, hidden, cell):
        attend, coverage = self.prepare_attention(model.attention, encoded, mask)
        run_lstm_step = baselines.create_lstm_step(model.decoder.gates.weight, model.decoder.gates.bias)
        state = hidden, cell, torch.zeros_like(encoded[:, 0]), coverage
        return baselines.decode_steps(model.feed, run_lstm_step, attend, target, *state)[0]

    def decode_without_feeding(self, model, target, encoded, mask, hidden, cell):
        layer, (query, _, _) = model.attention, run_fused_lstm([model.decoder], target, hidden[None], cell[None])
        attended = self.scan_attention(
            layer.query_projection(query),
            layer.key_projection(encoded),
            encoded,
            layer.score_weight,
            coverage_weight=layer.coverage_weight,
            source_mask=mask,
        )
        return target, query, attended.context, attended.scores, attended.coverage_loss


class ChunkedModel(EagerModel):
    """The `mode="reduce-overhead"` baseline, which compiles `CHUNK_STEPS` decoder steps into one CUDA graph.

    With one graph per step the loop is host-bound, and the fully unrolled loop takes minutes to compile.
    """

    def __init__(self, compile):
        super().__init__(compile)
        self.decode_chunk = compile(decode_chunk)

    def __call__(self, **batch):
        torch.compiler.cudagraph_mark_step_begin()
        return super().__call__(**batch)

    def decode_with_feeding(self, model, target, encoded, mask, hidden, cell):
        keys, chunks = model.attention.key_projection(encoded), []
        # The initial state requires gradients, like later states, so that all chunks share one compiled graph.
        context = encoded.new_zeros(encoded[:, 0].shape).requires_grad_()
        state = hidden, cell, context, baselines.make_zero_coverage(keys)
        for embedded in target.split(CHUNK_STEPS, 1):
            outputs, state = self.decode_chunk(model, keys, encoded, mask, embedded, *state)
            chunks.append(outputs)
        return [torch.cat(field, 1) for field in zip(*chunks, strict=True)]


def decode_chunk(model, keys, values, mask, embedded, *state):
    def run_lstm_step(inputs, hidden, cell):  # elementwise operators, which Inductor fuses
        gates = model.decoder.gates(torch.cat([inputs, hidden], 1))
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell

    attend = functools.partial(baselines.attend_layer_step, model.attention, keys, values, mask)
    return baselines.decode_steps(model.feed, run_lstm_step, attend, embedded, *state)


def run_fused_lstm(directions, embedded, hidden, cell):
    """Runs the kernel of `torch.nn.LSTM` with the weights of one or two `summ_ops.nn.LSTM` layers."""
    weights = [w for d in directions for w in (d.input_weight, d.hidden_weight, d.bias, torch.zeros_like(d.bias))]
    outputs, hidden, cell = torch.lstm(
        embedded.transpose(0, 1).contiguous(),
        (hidden, cell),
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=True,
        bidirectional=len(directions) == 2,
        batch_first=False,
    )
    return outputs.transpose(0, 1).contiguous(), hidden, cell


def attend_decoder_step(
    keys, values, query_weight, query_bias, score_weight, coverage_weight, source_mask, states, coverage
):
    query = F.linear(states, query_weight, query_bias)
    return baselines.attend_step(keys, values, score_weight, coverage_weight, source_mask, query, coverage)


def create_step_loop(compile):
    """The decoder loop of `EagerModel`: torch's fused LSTM cell, and an attention step under `compile`."""
    attend_step = compile(attend_decoder_step)

    def run_decoder(embedded, keys, values, hidden, cell, feed_weight, feed_bias, gate_weight, gate_bias, **attention):
        names = "query_weight", "query_bias", "score_weight", "coverage_weight", "source_mask"
        outputs, (*_, coverage) = baselines.decode_steps(
            functools.partial(F.linear, weight=feed_weight, bias=feed_bias),
            baselines.create_lstm_step(gate_weight, gate_bias),
            functools.partial(attend_step, keys, values, *(attention[name] for name in names)),
            embedded,
            hidden,
            cell,
            torch.zeros_like(values[:, 0]),
            baselines.make_zero_coverage(keys),
        )
        return summ_ops.AttentionDecoderOutput(*outputs, coverage)

    return run_decoder


def create_decoder_problem(row):
    """As in the paper's model, keys and values are twice as wide as the LSTM. Only the sources are ragged."""
    B, T, S, E, H = row.get_sizes("BTSEH")
    shapes = {"embedded": (B, T, E), "keys": (B, S, 2 * H), "values": (B, S, 2 * H), "hidden": (B, H), "cell": (B, H)}
    arguments = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    layers = {"feed": (E, E + 2 * H), "gate": (4 * H, E + H), "query": (2 * H, 2 * H)}
    for name, (output_size, input_size) in layers.items():
        arguments[f"{name}_weight"] = torch.randn(output_size, input_size) * input_size**-0.5
        arguments[f"{name}_bias"] = torch.randn(output_size) / 10
    mask = inputs.make_length_mask(B, S, row.ragged)
    arguments |= {"score_weight": torch.randn(2 * H) * (2 * H) ** -0.5, "coverage_weight": torch.randn(2 * H)}
    work = count_linear_work(B * T, sum(rows * columns for rows, columns in layers.values()), row.backward)
    work += count_additive_attention_work(T * inputs.count_valid(mask, B * S), 2 * H, 2 * H, row.backward)
    return Problem(arguments | {"source_mask": mask}, summ_ops.attention_decoder, create_step_loop, B * T, work)
