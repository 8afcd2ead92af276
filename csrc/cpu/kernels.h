// The kernel entry points. kernels/interface.py documents their shapes and contracts.
#pragma once

#include <tuple>

#include "cpu/view.h"

namespace summ {

void pointer_forward(View query, View keys, View values, View score_weight, View coverage_weight, View coverage,
                     View source_mask, View context, View attention, View scores, View final_coverage,
                     View coverage_loss, View saved_activations);

void pointer_steps_backward(View grad_context, View grad_attention, View grad_scores, View grad_final_coverage,
                            View grad_coverage_loss, View values, View source_mask, View saved_activations,
                            View total_grad_scores, View grad_coverage);

void pointer_scores_backward(View total_grad_scores, View grad_context, View query, View keys, View score_weight,
                             View coverage_weight, View source_mask, View saved_activations, View grad_query,
                             View grad_keys, View grad_weights, View grad_values);

void decoder_forward(View token_inputs, View hidden, View cell, View coverage, View target_lengths, View keys,
                     View values, View value_inputs, View source_mask, View gate_weight, View gate_bias,
                     View query_weight, View query_bias, View score_weight, View coverage_weight, View inputs,
                     View states, View contexts, View scores, View coverage_loss, View final_coverage, View queries,
                     View gates, View saved_activations);

void decoder_backward(View grad_inputs, View grad_states, View grad_contexts, View grad_scores, View grad_coverage_loss,
                      View grad_final_coverage, View target_lengths, View keys, View values, View value_inputs,
                      View source_mask, View gate_weight, View query_weight, View score_weight, View coverage_weight,
                      View queries, View gates, View saved_activations, View total_grad_inputs, View grad_gates,
                      View grad_queries, View total_grad_scores, View grad_hidden, View grad_cell, View grad_coverage);

void copy_loss(View hidden, View weight, View bias, View copy_scores, View source_ids, View target_ids, View gate,
               View source_mask, View grad_losses, int64_t ignore_index, double label_smoothing, double softcap,
               double z_loss, View losses, View grad_hidden, View grad_weight, View grad_bias, View grad_copy_scores,
               View grad_gate);

void copy_log_probs_forward(View logits, View copy_scores, View source_ids, View gate, View source_mask,
                            View log_probs);

void copy_log_probs_backward(View grad_log_probs, View logits, View copy_scores, View source_ids, View gate,
                             View source_mask, View grad_logits, View grad_copy_scores, View grad_gate);

// The field order is that of the named tuple in kernels/interface.py.
struct AttentionOptions {
  View query_mask, key_mask, global_mask, cu_seqlens, relative_bias, sinks, seed;
  int64_t window_left, window_right;
  bool causal;
  double scale, softcap, dropout_p;
};

void attention_forward(View q, View k, View v, AttentionOptions options, View out, View softmax_statistics);

void attention_backward(View grad_out, View out, View softmax_statistics, View q, View k, View v,
                        AttentionOptions options, View grad_q, View grad_k, View grad_v, View grad_relative_bias,
                        View grad_sinks);

void segment_pool_forward(View tokens, View importance, View mask, int64_t stride, View segments, View segment_mask,
                          View weights);

void segment_pool_backward(View grad_segments, View tokens, View weights, View mask, int64_t stride, View grad_tokens,
                           View grad_importance);

void indexed_attention(View q, View k, View v, View index, View bias, double scale, View out);

using TokenRules = std::tuple<View, int64_t, View, int64_t, View, View, double, bool>;
void decode_step(View logits, View copy_scores, View source_ids, View gate, View source_mask, View beam_scores,
                 View histories, TokenRules rules, int64_t extended_size, View scores, View ids, View parents);

void advance_beams(View candidate_scores, View candidate_ids, View candidate_parents, View eos_token_ids,
                   bool is_last_step, bool stops_early, View divisors, View histories, View scores, View parents,
                   View finished, View finished_scores, View saw_nan);

void linear(View input, View weight, View bias, View out);

void int8_linear(View input, View weight, View scales, View bias, View out);

bool is_matmul_faster_than_torch();
void matmul(View a, View b, View bias, View out);

void dropout(View input, View seed, double dropout_p, View out);

void cell_forward(View gates, View hidden_gates, View state, View hidden, View cell, View saved_activations);

void cell_backward(View grad_hidden, View grad_cell, View saved_activations, View grad_gates, View grad_hidden_gates,
                   View grad_state);

void lstm_forward(View inputs, View weight, View bias, View hidden, View cell, View mask, bool is_gru, View outputs,
                  View final_hidden, View final_cell, View saved_activations);

void lstm_backward(View grad_outputs, View grad_final_hidden, View grad_final_cell, View inputs, View weight, View mask,
                   View saved_activations, bool is_gru, View grad_inputs, View grad_weight, View grad_bias,
                   View grad_hidden, View grad_cell);

}  // namespace summ
