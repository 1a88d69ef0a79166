#include <array>

#include "cli/translation.h"

namespace onefold {
namespace {

constexpr auto kMegatronOptions = std::to_array<Entry>({
    renamed("save", "output-dir"),
    renamed("max-epochs", "num-train-epochs"),
    renamed("ulysses-sequence-parallel-size", "context-parallel-size"),

    // Loading and saving.
    ignored("load-safetensors save-safetensors no-save-rng num-workers"),
    // Kernels, which are chosen by the device and probed.
    ignored(
        "attention-backend use-flash-attn cross-entropy-loss-fusion no-gradient-accumulation-fusion "
        "no-masked-softmax-fusion no-rope-fusion attention-softmax-in-fp32 transformer-impl moe-grouped-gemm "
        "moe-permute-fusion moe-shared-expert-overlap moe-token-dispatcher-type moe-router-dtype"),
    // Memory.
    ignored("recompute-method recompute-num-layers use-distributed-optimizer use-precision-aware-optimizer "
            "overlap-cpu-optimizer-d2h-h2d overlap-grad-reduce overlap-param-gather "
            "accumulate-allreduce-grads-in-fp32"),
    ignored("log-interval tensorboard-dir"),
    // What follows from the model's family.
    ignored(
        "spec swiglu group-query-attention qk-layernorm disable-bias-linear add-qkv-bias normalization "
        "use-rotary-position-embeddings position-embedding-type rotary-percent apply-layernorm-1p "
        "untie-embeddings-and-output-weights attention-output-gate use-gated-attention vocab-size "
        "make-vocab-size-divisible-by max-position-embeddings moe-layer-freq moe-router-score-function "
        "moe-shared-expert-gate multi-latent-attention moe-router-enable-expert-bias moe-router-pre-softmax"),
    // Context parallelism is always by heads, which gives the same result.
    ignored("cp-comm-type context-parallel-algo ulysses-degree-in-cp"),

    shape("num-layers", "num_hidden_layers"),
    shape("hidden-size", "hidden_size"),
    shape("ffn-hidden-size", "intermediate_size"),
    shape("num-attention-heads", "num_attention_heads"),
    shape("num-query-groups", "num_key_value_heads"),
    shape("kv-channels", "head_dim"),
    shape("norm-epsilon", "rms_norm_eps"),
    shape("rotary-base", "rope_theta"),
    shape("q-lora-rank", "q_lora_rank"),
    shape("kv-lora-rank", "kv_lora_rank"),
    shape("qk-head-dim", "qk_nope_head_dim"),
    shape("qk-pos-emb-head-dim", "qk_rope_head_dim"),
    shape("v-head-dim", "v_head_dim"),
    shape("moe-router-num-groups", "n_group"),
    shape("moe-router-group-topk", "topk_group"),
    shape("moe-router-topk-scaling-factor", "routed_scaling_factor"),
    shape("num-experts", "num_experts"),
    shape("moe-router-topk", "num_experts_per_tok"),
    shape("moe-ffn-hidden-size", "moe_intermediate_size"),
    shape("moe-shared-expert-intermediate-size", "shared_expert_intermediate_size"),

    only("optimizer", "adam adamw", "the optimizer is AdamW"),
    only("finetune", "true", "a run starts at step 1, and --resume continues one"),
    only("attention-dropout hidden-dropout", "0", "only LoRA has dropout, with --lora-dropout"),
    only("moe-router-bias-update-rate", "0", "a router's bias is never trained"),
    only("expert-tensor-parallel-size", "1",
         "an expert is never divided, so use --expert-model-parallel-size"),
    only("moe-router-load-balancing-type", "none aux_loss", "the only balancing is --moe-aux-loss-coeff"),
});

void combine_megatron(Translation& job) {
  const Flag* balancing = job.theirs("moe-router-load-balancing-type");
  if (balancing != nullptr && balancing->value() == "none")
    job.flags.push_back({"moe-aux-loss-coeff", {"0"}});
}

}  // namespace

const Stack& megatron_stack() {
  static const Stack kStack{"Megatron", kMegatronOptions, combine_megatron};
  return kStack;
}

}  // namespace onefold
