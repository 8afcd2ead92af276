"""The kernels that a backend implements.

Arguments are validated and on one device, and autocast is off. Inputs may have any strides and any size, including 0.
Outputs are contiguous and uninitialized: a kernel writes every element of each, and skips an output that is None.

Shapes: B sources, R = B * K rows (row r reads source r // K), T steps, S source positions, A attention width, C value
width, E hidden width, V vocabulary, X extended vocabulary, N tokens, M keys or segments, H heads, D head width,
P stored keys. A tensor marked "acc" has the accumulation dtype: float32, or float64 for float64 inputs. Ids are int64.
No input or gradient value at a masked position affects a result, and every output there is 0 (-inf for scores). An
incoming gradient that is None counts as zeros.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

# From this many rows, the C++ `matmul`, which packs a layer's weight, is faster than `linear`, which packs the rows.
MIN_ROWS_TO_PACK_WEIGHT = 256
# The limit on K and on k of Triton's `advance_beams`, which ranks by comparing all pairs in registers.
MAX_TRITON_BEAM_CANDIDATES = 64


class AttentionOptions(NamedTuple):
    """The masks and options of the attention kernels. The struct in csrc/cpu/kernels.h has the same field order.

    Query n stands at position i = M - N + n. It attends to key j if both are valid and in one packed sequence,
    `-window_left <= j - i <= window_right` or either is global, and `j <= i` if causal. Its score is scaled, capped and
    biased, in that order. A bias or sink of -inf acts as a mask. kernels/reference/dropout.py defines which weights
    every backend drops.
    """

    query_mask: Tensor | None  # [B,N]
    key_mask: Tensor | None  # [B,M]
    global_mask: Tensor | None  # [B,M], given only if N <= M
    cu_seqlens: Tensor | None  # [n+1] int32, given only if B = 1 and N = M; wrong values must not cause a wrong access
    relative_bias: Tensor | None  # [H,2L+1] acc, indexed by clamp(j - i, -L, L) + L; given only if N <= M
    sinks: Tensor | None  # [H] acc
    seed: Tensor | None  # [2] int64 in [0, 2^32), given if dropout_p > 0
    window_left: int  # at most max(N, M), which means no limit
    window_right: int  # likewise
    causal: bool
    scale: float
    softcap: float  # 0 for none
    dropout_p: float


class TokenRules(NamedTuple):
    """What `decode_step` does to a row's log-probabilities: it adds biases, penalizes repeats, and applies bans.

    An id outside [0, X) is ignored. Where a tensor has B rows, B divides R, and row r reads row `r // (R / B)`. The
    tuple in csrc/cpu/kernels.h has the same field order.
    """

    banned_ids: Tensor | None = None  # [N]
    no_repeat_ngram_size: int = 0  # bans a token that would complete an n-gram of the row's history
    encoder_input_ids: Tensor | None = None  # [B,S]; a negative id is padding
    encoder_no_repeat_ngram_size: int = 0  # the same for an n-gram of `encoder_input_ids`
    bias_sequences: Tensor | None = None  # [B,N,W], left-padded with -1, and distinct within each of the B tables
    biases: Tensor | None = None  # [N] acc, added to a sequence's last token if the history ends with the others
    repetition_penalty: float = 1.0  # for each token of the history, multiplies a negative score and divides any other
    penalize_logits: bool = False  # whether that score is the logit; True only if there are no copy scores


class Kernels(Protocol):
    """The kernels that every backend implements."""

    def pointer_forward(
        self,
        query: Tensor,  # [R,T,A]
        keys: Tensor,  # [B,S,A]
        values: Tensor | None,  # [B,S,C]
        score_weight: Tensor,  # [A] acc
        coverage_weight: Tensor | None,  # [A] acc
        coverage: Tensor | None,  # [R,S] acc
        source_mask: Tensor | None,  # [B,S]
        context: Tensor | None,  # out [R,T,C]
        attention: Tensor,  # out [R,T,S]
        scores: Tensor,  # out [R,T,S]
        final_coverage: Tensor,  # out [R,S] acc
        coverage_loss: Tensor,  # out [R,T] acc
        saved_activations: Tensor | None,  # out [3,R,T,S] acc
    ) -> None:
        """Runs the T steps.

        `saved_activations` holds the attention, the coverage before each step, and the derivative d score / d coverage
        (0 without a coverage weight). With that derivative, the sequential part of backward does not read the keys.
        """

    def pointer_steps_backward(
        self,
        grad_context: Tensor | None,
        grad_attention: Tensor | None,
        grad_scores: Tensor | None,
        grad_final_coverage: Tensor | None,
        grad_coverage_loss: Tensor | None,
        values: Tensor | None,
        source_mask: Tensor | None,
        saved_activations: Tensor,
        total_grad_scores: Tensor,  # out [R,T,S] acc
        grad_coverage: Tensor,  # out [R,S] acc
    ) -> None:
        """Runs the steps in reverse, and accumulates every output's gradient into `total_grad_scores`."""

    def pointer_scores_backward(
        self,
        total_grad_scores: Tensor,
        grad_context: Tensor | None,
        query: Tensor,
        keys: Tensor,
        score_weight: Tensor,
        coverage_weight: Tensor | None,
        source_mask: Tensor | None,
        saved_activations: Tensor,
        grad_query: Tensor | None,  # out [R,T,A]
        grad_keys: Tensor | None,  # out [B,S,A]
        grad_weights: Tensor | None,  # out [2,A] acc, given with grad_keys: score weight, coverage weight (or zeros)
        grad_values: Tensor | None,  # out [B,S,C], given only with grad_context
    ) -> None:
        """Recomputes tanh and computes the input gradients. The steps are independent in this pass."""

    def gemm(
        self,
        left: Tensor,  # [M,K]
        right: Tensor,  # [K,N]
        bias: Tensor | None,  # [N]
        out: Tensor,  # out [M,N]
    ) -> None:
        """`left @ right + bias`, with the fastest GEMM on this backend's device."""

    def decoder_forward(
        self,
        token_inputs: Tensor,  # [R,T,E], contiguous
        hidden: Tensor,  # [R,H]
        cell: Tensor,  # [R,H]
        coverage: Tensor | None,  # [R,S] acc
        target_lengths: Tensor | None,  # [R], to be clamped to 0..T; a later step is a masked position
        keys: Tensor,  # [B,S,A]
        values: Tensor,  # [B,S,C]
        value_inputs: Tensor | None,  # [B,S,E], contiguous; None only if T <= 1
        source_mask: Tensor | None,  # [B,S]
        gate_weight: Tensor,  # [4H,E+H]
        gate_bias: Tensor,  # [4H]
        query_weight: Tensor,  # [A,2H]
        query_bias: Tensor,  # [A]
        score_weight: Tensor,  # [A] acc
        coverage_weight: Tensor | None,  # [A] acc
        inputs: Tensor,  # out [R,T,E]
        states: Tensor,  # out [R,T,2H]: the cell state, then the hidden state
        contexts: Tensor,  # out [R,T,C]
        scores: Tensor,  # out [R,T,S]
        coverage_loss: Tensor,  # out [R,T] acc
        final_coverage: Tensor,  # out [R,S] acc
        queries: Tensor | None,  # out [R,T,A], given with the two below
        gates: Tensor | None,  # out [R,T,5H] acc: the four gates after their activations, and the previous cell state
        saved_activations: Tensor | None,  # out [3,R,T,S] acc, as in `pointer_forward`
    ) -> None:
        """The recurrence of `summ_ops.attention_decoder`. Here E is the LSTM cell's input width, and H its state width.

        `inputs[t] = token_inputs[t] + attention[t - 1] @ value_inputs`, with no second term at t = 0. So no step reads
        `values`, and the contexts are one GEMM for each source after the loop.
        """

    def decoder_backward(
        self,
        grad_inputs: Tensor | None,
        grad_states: Tensor | None,
        grad_contexts: Tensor | None,
        grad_scores: Tensor | None,
        grad_coverage_loss: Tensor | None,
        grad_final_coverage: Tensor | None,
        target_lengths: Tensor | None,
        keys: Tensor,
        values: Tensor,
        value_inputs: Tensor,
        source_mask: Tensor | None,
        gate_weight: Tensor,
        query_weight: Tensor,
        score_weight: Tensor,
        coverage_weight: Tensor | None,
        queries: Tensor,
        gates: Tensor,
        saved_activations: Tensor,
        total_grad_inputs: Tensor,  # out [R,T,E], which is also the gradient of `token_inputs`
        grad_gates: Tensor,  # out [R,T,4H], of the gates' logits
        grad_queries: Tensor,  # out [R,T,A]
        total_grad_scores: Tensor,  # out [R,T,S] acc
        grad_hidden: Tensor,  # out [R,H]
        grad_cell: Tensor,  # out [R,H]
        grad_coverage: Tensor,  # out [R,S] acc
    ) -> None:
        """Runs the steps in reverse, and recomputes tanh for the queries' gradients.

        The op computes the gradients of the weights, keys and values from these outputs, for all steps at once.
        """

    def copy_loss(
        self,
        hidden: Tensor | None,  # [R,T,E]
        weight: Tensor | None,  # [V,E]
        bias: Tensor | None,  # [V] acc
        copy_scores: Tensor | None,  # [R,T,S], in any dtype
        source_ids: Tensor | None,  # [B,S]
        target_ids: Tensor,  # [R,T]
        gate: Tensor | None,  # [R,T] acc
        source_mask: Tensor | None,  # [B,S]
        grad_losses: Tensor | None,  # [R,T] acc; None means ones
        ignore_index: int,
        label_smoothing: float,
        softcap: float,  # of the logits; 0 means none
        z_loss: float,  # the weight of logsumexp(logits)^2
        losses: Tensor,  # out [R,T] acc, like the five below; on a CPU, grad_weight may be bfloat16
        grad_hidden: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        grad_copy_scores: Tensor | None,
        grad_gate: Tensor | None,
    ) -> None:
        """Each target's loss and, in the same pass, the gradients of `(losses * grad_losses).sum()`.

        An ignored target is a masked row. Raises for a negative target, a target >= V without `copy_scores`, and
        a negative source id at an active position (unmasked, with a score above -inf, in a row that is not ignored).
        """

    def copy_log_probs_forward(
        self,
        logits: Tensor | None,  # [R,T,V]
        copy_scores: Tensor | None,  # [R,T,S], in any dtype
        source_ids: Tensor | None,  # [B,S]
        gate: Tensor | None,  # [R,T] acc
        source_mask: Tensor | None,  # [B,S]
        log_probs: Tensor,  # out [R,T,X]
    ) -> None:
        """Raises for a source id outside [0, X) at an active position."""

    def copy_log_probs_backward(
        self,
        grad_log_probs: Tensor,  # [R,T,X]; a token of probability 0 is a masked position
        logits: Tensor | None,
        copy_scores: Tensor | None,
        source_ids: Tensor | None,
        gate: Tensor | None,
        source_mask: Tensor | None,
        grad_logits: Tensor | None,  # out, like the two below: given with its input, in its dtype
        grad_copy_scores: Tensor | None,
        grad_gate: Tensor | None,
    ) -> None:
        """Recomputes the mixture, because half-precision log-probabilities are too imprecise for the gradient."""

    def attention_forward(
        self,
        q: Tensor,  # [B,H,N,D]
        k: Tensor,  # [B,G,M,D], where G divides H
        v: Tensor,  # [B,G,M,D]
        options: AttentionOptions,
        out: Tensor,  # out [B,H,N,D], dense, with D innermost and the other dimensions in any order
        softmax_statistics: Tensor,  # out [B,H,N,2] acc: the row max and log-sum-exp minus it, in any base
    ) -> None:
        """Window and segment attention. A query with no visible key gives zeros."""

    def attention_backward(
        self,
        grad_out: Tensor,
        out: Tensor,
        softmax_statistics: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        grad_q: Tensor,  # out, with a layout like that of `out`, as have the next two
        grad_k: Tensor,
        grad_v: Tensor,
        grad_relative_bias: Tensor | None,  # out [H,2L+1] acc
        grad_sinks: Tensor | None,  # out [H] acc
    ) -> None:
        """Recomputes the attention weights from `softmax_statistics`."""

    def segment_pool_forward(
        self,
        tokens: Tensor,  # [B,N,E]
        importance: Tensor | None,  # [B,N] acc; -inf is a masked position
        mask: Tensor | None,  # [B,N]
        stride: int,
        segments: Tensor,  # out [B,M,E]
        segment_mask: Tensor,  # out [B,M]
        weights: Tensor,  # out [B,M,kernel size] acc: the weight of token `start + m * stride + i` in segment m
    ) -> None:
        """Segment m is valid if it contains a valid token and, for m > 0, a valid token follows segment m - 1.

        The second condition depends only on `mask`. An invalid segment has zero weights. `start` is the position of
        the row's first valid token.
        """

    def segment_pool_backward(
        self,
        grad_segments: Tensor,
        tokens: Tensor | None,  # given with grad_importance
        weights: Tensor,  # a weight of 0 marks a masked position
        mask: Tensor | None,
        stride: int,
        grad_tokens: Tensor,  # out [B,N,E]
        grad_importance: Tensor | None,  # out [B,N] acc
    ) -> None: ...

    def indexed_attention(
        self,
        q: Tensor,  # [R,H,D]
        k: Tensor,  # [P,H,D], with a last stride of 1
        v: Tensor,  # [P,H,D], the same
        index: Tensor,  # [B,L]
        bias: Tensor | None,  # [H,L] acc, added to the scaled scores
        scale: float,
        out: Tensor,  # out [R,H,D]
    ) -> None:
        """Row r attends to the keys `index[r // K]`, where a negative entry is masked. Raises for an entry >= P."""

    def decode_step(
        self,
        logits: Tensor | None,  # [R,1,V]
        copy_scores: Tensor | None,  # [R,1,S], in any dtype
        source_ids: Tensor | None,
        gate: Tensor | None,  # [R,1] acc
        source_mask: Tensor | None,
        beam_scores: Tensor,  # [G,R/G] acc: G groups of rows, ranked separately. A row at -inf is masked
        histories: Tensor,  # [G,R/G,L]; a negative id is padding
        rules: TokenRules,
        extended_size: int,
        scores: Tensor,  # out [G,k] acc, best first, with NaN before any number
        ids: Tensor,  # out [G,k]; like `parents`, in range but arbitrary where the score is -inf
        parents: Tensor,  # out [G,k]
    ) -> None:
        """Each group's top k continuations under `copy_log_probs_forward` and `rules`. k is at most R/G * X.

        A banned token whose log-probability is NaN may score either NaN or -inf.
        """


class OptionalKernels(Protocol):
    """Kernels that a backend may omit, in which case the caller uses torch's operators.

    Look one up with `summ_ops.backends.find_backend_for_kernel`. A backward kernel accompanies its forward kernel.
    """

    def advance_beams(
        self,
        candidate_scores: Tensor,  # [B*G,k] float32, for G groups of W beams per source, and k >= W
        candidate_ids: Tensor,  # [B*G,k]
        candidate_parents: Tensor,  # [B*G,k], in 0..W-1
        eos_token_ids: Tensor,  # [N]
        is_last_step: bool,  # if True, every candidate finishes
        stops_early: bool,  # whether a source is done as soon as K sequences are finished
        divisors: Tensor,  # [2]: the length penalty at this step, and the most favorable one for an active beam
        histories: Tensor,  # in and out [B,K,L], contiguous like all below
        scores: Tensor,  # out [B,K]
        parents: Tensor,  # out [B,K], row indices into the flattened batch
        finished: Tensor,  # in and out [B,K,L]
        finished_scores: Tensor,  # in and out [B,K]
        saw_nan: Tensor,  # in and out []
    ) -> None:
        """Splits the candidates into finished hypotheses and the next step's beams."""

    def add_layer_norm(
        self,
        input: Tensor,  # [N,E]
        residual: Tensor,  # [N,E]
        weight: Tensor,  # [E]
        bias: Tensor,  # [E]
        eps: float,
        out: Tensor,  # out [N,E]
    ) -> None:
        """The LayerNorm of `input + residual`. The sum is not rounded."""

    def project_logits(
        self,
        hidden: Tensor,  # [R,E], in half precision like the two below
        weight: Tensor,  # [V,E]
        bias: Tensor | None,  # [V]
        out: Tensor,  # out [R,V] float32
    ) -> None: ...

    def linear(
        self,
        input: Tensor,  # [N,E]
        weight: Tensor,  # [V,E]
        bias: Tensor | None,  # [V]
        out: Tensor,  # out [N,V]
    ) -> None: ...

    def int8_linear(
        self,
        input: Tensor,  # [N,E] float32
        weight: Tensor,  # [V,P] uint8 with a zero point of 128, contiguous; P is E rounded up to a multiple of 64
        scales: Tensor,  # [V] float32, contiguous like the bias
        bias: Tensor | None,  # [V]
        out: Tensor,  # out [N,V] float32
    ) -> None:
        """Rounds each activation to 8 bits, with a scale from its own row, and sums exact products."""

    def matmul(
        self,
        a: Tensor,  # [M,K] float32, like the rest
        b: Tensor,  # [K,N]
        bias: Tensor | None,  # [N]
        out: Tensor,  # out [M,N]
    ) -> None: ...

    def is_matmul_faster_than_torch(self) -> bool: ...

    def dropout(
        self,
        input: Tensor,  # [N,E]
        seed: Tensor,
        dropout_p: float,
        out: Tensor,  # out [N,E]
    ) -> None:
        """Applies the mask of kernels/reference/dropout.py for head 0, with rows as queries and columns as keys."""

    def cell_forward(
        self,
        gates: Tensor,  # [B,4H] logits in torch's order; for a GRU, [B,3H] from its inputs
        hidden_gates: Tensor | None,  # [B,3H], a GRU's logits from its hidden state
        state: Tensor,  # [B,H], an LSTM's cell or a GRU's hidden state
        hidden: Tensor,  # out [B,H]
        cell: Tensor | None,  # out [B,H]
        saved_activations: Tensor | None,  # out [B,5H] acc: the activated gates, and the previous state
    ) -> None: ...

    def cell_backward(
        self,
        grad_hidden: Tensor | None,
        grad_cell: Tensor | None,
        saved_activations: Tensor,
        grad_gates: Tensor,  # out, like the two below
        grad_hidden_gates: Tensor | None,
        grad_state: Tensor,
    ) -> None: ...

    def lstm_forward(
        self,
        inputs: Tensor,  # [B,T,E]
        weight: Tensor,  # [D,4H,E+H], gates in torch's order
        bias: Tensor,  # [D,4H]
        hidden: Tensor,  # [D,B,H]
        cell: Tensor,  # [D,B,H]
        mask: Tensor | None,  # [B,T]; a masked position takes no step
        is_gru: bool,  # if True, the gates are reset, update and the candidate's two terms, and cell == hidden
        outputs: Tensor,  # out [B,T,D*H]
        final_hidden: Tensor,  # out [D,B,H]
        final_cell: Tensor,  # out [D,B,H]
        saved_activations: Tensor | None,  # out [D,B,T,6H] acc: each position's gates and previous state
    ) -> None:
        """Runs D directions, the second from right to left, over T positions with state width H.

        The weights and the initial state may have any floating dtype.
        """

    def lstm_backward(
        self,
        grad_outputs: Tensor,
        grad_final_hidden: Tensor,
        grad_final_cell: Tensor,
        inputs: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        saved_activations: Tensor,
        is_gru: bool,
        grad_inputs: Tensor,  # out [D,B,T,E], one term per direction
        grad_weight: Tensor,  # out, like the three below
        grad_bias: Tensor,
        grad_hidden: Tensor,
        grad_cell: Tensor,
    ) -> None: ...
