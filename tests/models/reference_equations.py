"""Reference implementations for one unpadded example. They share no code with the models."""

import torch


def run_lstm_step(weight, bias, inputs, hidden, cell):
    input_gate, forget_gate, candidate, output_gate = (weight @ torch.cat([inputs, hidden]) + bias).chunk(4)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def run_lstm(layer, inputs, state=None):
    """Returns the outputs [N,H] and the last state."""
    zeros = layer.bias.new_zeros(len(layer.bias) // 4)
    state, outputs = state or (zeros, zeros), []
    for vector in inputs:
        state = run_lstm_step(torch.cat([layer.input_weight, layer.hidden_weight], 1), layer.bias, vector, *state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def run_bidirectional(layer, inputs, run_direction=run_lstm):
    """Returns the outputs [N,2H] and the concatenated final hidden states."""
    forward, backward = (
        run_direction(layer.left_to_right, inputs)[0],
        run_direction(layer.right_to_left, inputs.flip(0))[0],
    )
    return torch.cat([forward, backward.flip(0)], 1), torch.cat([forward[-1], backward[-1]])


def compute_attention_weights(layer, query, states):
    summed = (
        states @ layer.key_projection.weight.T + layer.query_projection.weight @ query + layer.query_projection.bias
    )
    return (summed.tanh() @ layer.score_weight).softmax(0)


def compute_multihead_attention(layer, queries, keys):
    """Attends from one query [E] to `keys` [N,E], and returns the concatenated heads before `out_proj`."""
    projections = zip(
        (queries[None], keys, keys), layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3), strict=True
    )
    q, k, v = ((x @ weight.T + bias).unflatten(1, (layer.num_heads, -1)) for x, weight, bias in projections)
    weights = ((q * k).sum(2) / q.shape[2] ** 0.5).softmax(0)
    return (weights[..., None] * v).sum(0).flatten()


def apply_feed_forward(layer, state, activation):
    return layer.feed_forward_norm(state + layer.contract(activation(layer.expand(state))))
