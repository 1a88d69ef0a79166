"""The keyword arguments of each command. `make docs` writes this file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

Path = str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]
Data = Path | Rows | Sequence[Path | Rows]
Code = Path | Callable[..., Any] | Mapping[str, Callable[..., Any]]


class Sft(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    dataset: Data | None
    val_dataset: Data | None
    split_dataset_ratio: float | None
    max_length: int | None
    truncate: bool | None
    split_turns: bool | None
    trained_tokens: str | None
    packing: bool | None
    shuffle: bool | None
    global_batch_size: int | None
    num_train_epochs: float | None
    train_iters: int | None
    freeze_vit: bool | None
    freeze_aligner: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    train_type: str | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | Sequence[str] | None
    merge_lora: bool | None
    lr: float | None
    min_lr: float | None
    lr_decay_style: str | None
    lr_warmup_fraction: float | None
    lr_warmup_iters: int | None
    lr_warmup_from_zero: bool | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    clip_grad: float | None
    recompute_granularity: str | None
    moe_aux_loss_coeff: float | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    output_dir: Path | None
    resume: bool | None
    overwrite: bool | None
    save_interval: int | None
    max_ckpt_to_keep: int | None
    keep_best: str | None
    no_save_optim: bool | None
    eval_interval: int | None
    skip_eval_before_train: bool | None
    exit_interval: int | None
    report_to: str | Sequence[str] | None
    project_name: str | None
    run_name: str | None
    profile_steps: int | Sequence[int] | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
    defaults_of: str | None


class Dpo(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    dataset: Data | None
    val_dataset: Data | None
    split_dataset_ratio: float | None
    max_length: int | None
    shuffle: bool | None
    global_batch_size: int | None
    num_train_epochs: float | None
    train_iters: int | None
    freeze_vit: bool | None
    freeze_aligner: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    train_type: str | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | Sequence[str] | None
    merge_lora: bool | None
    lr: float | None
    min_lr: float | None
    lr_decay_style: str | None
    lr_warmup_fraction: float | None
    lr_warmup_iters: int | None
    lr_warmup_from_zero: bool | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    clip_grad: float | None
    recompute_granularity: str | None
    moe_aux_loss_coeff: float | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    output_dir: Path | None
    resume: bool | None
    overwrite: bool | None
    save_interval: int | None
    max_ckpt_to_keep: int | None
    keep_best: str | None
    no_save_optim: bool | None
    eval_interval: int | None
    skip_eval_before_train: bool | None
    exit_interval: int | None
    report_to: str | Sequence[str] | None
    project_name: str | None
    run_name: str | None
    profile_steps: int | Sequence[int] | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
    defaults_of: str | None
    loss_type: str | None
    beta: float | None
    simpo_gamma: float | None
    rpo_alpha: float | None


class Rm(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    dataset: Data | None
    val_dataset: Data | None
    split_dataset_ratio: float | None
    max_length: int | None
    shuffle: bool | None
    global_batch_size: int | None
    num_train_epochs: float | None
    train_iters: int | None
    freeze_vit: bool | None
    freeze_aligner: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    train_type: str | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | Sequence[str] | None
    merge_lora: bool | None
    lr: float | None
    min_lr: float | None
    lr_decay_style: str | None
    lr_warmup_fraction: float | None
    lr_warmup_iters: int | None
    lr_warmup_from_zero: bool | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    clip_grad: float | None
    recompute_granularity: str | None
    moe_aux_loss_coeff: float | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    output_dir: Path | None
    resume: bool | None
    overwrite: bool | None
    save_interval: int | None
    max_ckpt_to_keep: int | None
    keep_best: str | None
    no_save_optim: bool | None
    eval_interval: int | None
    skip_eval_before_train: bool | None
    exit_interval: int | None
    report_to: str | Sequence[str] | None
    project_name: str | None
    run_name: str | None
    profile_steps: int | Sequence[int] | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
    defaults_of: str | None
    center_rewards_coefficient: float | None


class Distill(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    prompt_data: Data | None
    input_key: str | None
    rollout_batch_size: int | None
    n_samples_per_prompt: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None
    rollout_temperature: float | None
    rollout_top_p: float | None
    rollout_top_k: int | None
    ignore_eos: bool | None
    rollout_stop: str | Sequence[str] | None
    rollout_max_running: int | None
    rollout_prefill_tokens: int | None
    kv_pool_tokens: int | None
    rollout_num_gpus_per_engine: int | None
    tools: Code | Sequence[Code] | None
    function_tool_path: Code | Sequence[Code] | None
    environment: Code | None
    gym_env: Code | None
    agent_command: str | None
    agent_cwd: Path | None
    agent_env: str | Sequence[str] | None
    max_turns: int | None
    rollout_max_turn_len: int | None
    max_tool_response_len: int | None
    tool_timeout: float | None
    agent_timeout: float | None
    episode_workers: int | None
    num_rollout: int | None
    num_train_epochs: float | None
    train_iters: int | None
    ppo_epochs: int | None
    global_batch_size: int | None
    shuffle: bool | None
    rollout_shuffle: bool | None
    save_rollouts: bool | None
    mask_truncated: bool | None
    use_rollout_routing_replay: bool | None
    offload_frozen_models: bool | None
    rm_type: str | Sequence[str] | None
    custom_rm_path: Path | Sequence[Path] | None
    reward_weights: float | Sequence[float] | None
    label_key: str | None
    rm_url: str | None
    reward_timeout: float | None
    reward_workers: int | None
    debug_rewards: bool | None
    reward_model: Path | None
    teacher_model: Path | None
    beta: float | None
    fully_async: bool | None
    rollout_num_gpus: int | None
    resource: dict[str, Any] | str | None
    max_staleness: int | None
    num_iters_per_train_update: int | None
    probe_tolerance: float | None
    eval_prompt_data: Data | None
    split_dataset_ratio: float | None
    n_samples_per_eval_prompt: int | None
    eval_max_response_len: int | None
    eval_temperature: float | None
    eval_top_p: float | None
    freeze_vit: bool | None
    freeze_aligner: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    train_type: str | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | Sequence[str] | None
    merge_lora: bool | None
    lr: float | None
    min_lr: float | None
    lr_decay_style: str | None
    lr_warmup_fraction: float | None
    lr_warmup_iters: int | None
    lr_warmup_from_zero: bool | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    clip_grad: float | None
    recompute_granularity: str | None
    moe_aux_loss_coeff: float | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    output_dir: Path | None
    resume: bool | None
    overwrite: bool | None
    save_interval: int | None
    max_ckpt_to_keep: int | None
    keep_best: str | None
    no_save_optim: bool | None
    eval_interval: int | None
    skip_eval_before_train: bool | None
    exit_interval: int | None
    report_to: str | Sequence[str] | None
    project_name: str | None
    run_name: str | None
    profile_steps: int | Sequence[int] | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
    defaults_of: str | None


class Grpo(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    prompt_data: Data | None
    input_key: str | None
    rollout_batch_size: int | None
    n_samples_per_prompt: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None
    rollout_temperature: float | None
    rollout_top_p: float | None
    rollout_top_k: int | None
    ignore_eos: bool | None
    rollout_stop: str | Sequence[str] | None
    rollout_max_running: int | None
    rollout_prefill_tokens: int | None
    kv_pool_tokens: int | None
    rollout_num_gpus_per_engine: int | None
    tools: Code | Sequence[Code] | None
    function_tool_path: Code | Sequence[Code] | None
    environment: Code | None
    gym_env: Code | None
    agent_command: str | None
    agent_cwd: Path | None
    agent_env: str | Sequence[str] | None
    max_turns: int | None
    rollout_max_turn_len: int | None
    max_tool_response_len: int | None
    tool_timeout: float | None
    agent_timeout: float | None
    episode_workers: int | None
    num_rollout: int | None
    num_train_epochs: float | None
    train_iters: int | None
    ppo_epochs: int | None
    global_batch_size: int | None
    shuffle: bool | None
    rollout_shuffle: bool | None
    dynamic_sampling: bool | None
    dynamic_sampling_tries: int | None
    save_rollouts: bool | None
    mask_truncated: bool | None
    use_rollout_routing_replay: bool | None
    offload_frozen_models: bool | None
    rm_type: str | Sequence[str] | None
    custom_rm_path: Path | Sequence[Path] | None
    reward_weights: float | Sequence[float] | None
    label_key: str | None
    rm_url: str | None
    reward_timeout: float | None
    reward_workers: int | None
    debug_rewards: bool | None
    reward_model: Path | None
    overlong_penalty: float | None
    overlong_buffer: int | None
    advantage_estimator: str | None
    scale_rewards: str | None
    disable_grpo_std_normalization: bool | None
    advantage_epsilon: float | None
    normalize_advantages: bool | None
    kl_coef: float | None
    kl_in_reward: bool | None
    gamma: float | None
    loss_type: str | None
    importance_sampling_level: str | None
    eps_clip: float | None
    eps_clip_high: float | None
    eps_clip_c: float | None
    sapo_tau_pos: float | None
    sapo_tau_neg: float | None
    kl_loss_coef: float | None
    kl_loss_type: str | None
    use_unbiased_kl: bool | None
    entropy_coef: float | None
    calculate_per_token_loss: bool | None
    use_tis: bool | None
    tis_clip: float | None
    tis_clip_low: float | None
    tis_mode: str | None
    tis_level: str | None
    use_opsm: bool | None
    opsm_delta: float | None
    opsm_against: str | None
    teacher_model: Path | None
    opd_kl_coef: float | None
    fully_async: bool | None
    rollout_num_gpus: int | None
    resource: dict[str, Any] | str | None
    max_staleness: int | None
    num_iters_per_train_update: int | None
    probe_tolerance: float | None
    eval_prompt_data: Data | None
    split_dataset_ratio: float | None
    n_samples_per_eval_prompt: int | None
    eval_max_response_len: int | None
    eval_temperature: float | None
    eval_top_p: float | None
    freeze_vit: bool | None
    freeze_aligner: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    train_type: str | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | Sequence[str] | None
    merge_lora: bool | None
    lr: float | None
    min_lr: float | None
    lr_decay_style: str | None
    lr_warmup_fraction: float | None
    lr_warmup_iters: int | None
    lr_warmup_from_zero: bool | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    clip_grad: float | None
    recompute_granularity: str | None
    moe_aux_loss_coeff: float | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    output_dir: Path | None
    resume: bool | None
    overwrite: bool | None
    save_interval: int | None
    max_ckpt_to_keep: int | None
    keep_best: str | None
    no_save_optim: bool | None
    eval_interval: int | None
    skip_eval_before_train: bool | None
    exit_interval: int | None
    report_to: str | Sequence[str] | None
    project_name: str | None
    run_name: str | None
    profile_steps: int | Sequence[int] | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
    defaults_of: str | None


class Generate(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    prompt_data: Data | None
    input_key: str | None
    rollout_batch_size: int | None
    n_samples_per_prompt: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None
    rollout_temperature: float | None
    rollout_top_p: float | None
    rollout_top_k: int | None
    ignore_eos: bool | None
    rollout_stop: str | Sequence[str] | None
    rollout_max_running: int | None
    rollout_prefill_tokens: int | None
    kv_pool_tokens: int | None
    rollout_num_gpus_per_engine: int | None
    tools: Code | Sequence[Code] | None
    function_tool_path: Code | Sequence[Code] | None
    environment: Code | None
    gym_env: Code | None
    agent_command: str | None
    agent_cwd: Path | None
    agent_env: str | Sequence[str] | None
    max_turns: int | None
    rollout_max_turn_len: int | None
    max_tool_response_len: int | None
    tool_timeout: float | None
    agent_timeout: float | None
    episode_workers: int | None
    output: Path | None
    rm_type: str | Sequence[str] | None
    custom_rm_path: Path | Sequence[Path] | None
    reward_weights: float | Sequence[float] | None
    label_key: str | None
    rm_url: str | None
    reward_timeout: float | None
    reward_workers: int | None
    debug_rewards: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Serve(TypedDict, total=False):
    config: Path | None
    host: str | None
    port: int | None
    api_key: str | None
    served_model_name: str | None
    max_open_requests: int | None
    max_request_bytes: int | None
    shutdown_timeout: float | None
    language_model_only: bool | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    rollout_max_running: int | None
    rollout_prefill_tokens: int | None
    kv_pool_tokens: int | None
    rollout_num_gpus_per_engine: int | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Chat(TypedDict, total=False):
    config: Path | None
    temperature: float | None
    rollout_temperature: float | None
    top_p: float | None
    max_tokens: int | None
    rollout_max_response_len: int | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    rollout_max_running: int | None
    rollout_prefill_tokens: int | None
    kv_pool_tokens: int | None
    rollout_num_gpus_per_engine: int | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Score(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    dataset: Data | None
    output: Path | None
    temperature: float | None
    rollout_temperature: float | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Inspect(TypedDict, total=False):
    config: Path | None
    model: Path | None
    adapter: Path | None
    hub: str | None
    rope_scaling: str | None
    max_model_len: int | None
    random_init: bool | None
    seed: int | None
    min_pixels: int | None
    max_pixels: int | None
    allow_image_urls: bool | None
    dataset: Data | None
    max_length: int | None
    truncate: bool | None
    split_turns: bool | None
    trained_tokens: str | None
    pairs: bool | None
    json: bool | None
    system: str | None
    apply_chat_template_kwargs: dict[str, Any] | str | None
    enable_thinking: bool | None
    apply_chat_template: bool | None
    plain_text_prompts: bool | None
    eos_token: str | None
    model_name: str | Sequence[str] | None
    model_author: str | Sequence[str] | None
    data_encoding: str | None
    skip_bad_rows: bool | None
    data_seed: int | None
    rules_version: int | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Grade(TypedDict, total=False):
    config: Path | None
    input: Data | None
    output: Path | None
    data_encoding: str | None
    rm_type: str | Sequence[str] | None
    custom_rm_path: Path | Sequence[Path] | None
    reward_weights: float | Sequence[float] | None
    label_key: str | None
    rm_url: str | None
    reward_timeout: float | None
    reward_workers: int | None
    debug_rewards: bool | None


class Export(TypedDict, total=False):
    config: Path | None
    load: Path | None
    model: Path | None
    adapter: Path | None
    output_dir: Path | None
    merge_lora: bool | None
    dtype: str | None


class Doctor(TypedDict, total=False):
    config: Path | None
    model: Path | None
    json: bool | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None


class Compare(TypedDict, total=False):
    config: Path | None
    loss_tolerance: float | None
    reward_tolerance: float | None
    smoothing: int | None
    plot: Path | None
    json: bool | None


class Bench(TypedDict, total=False):
    config: Path | None
    model: Path | None
    only: str | None
    repeats: int | None
    json: bool | None
    train_type: str | None
    recompute_granularity: str | None
    global_batch_size: int | None
    seq_length: int | None
    rollout_batch_size: int | None
    rollout_max_prompt_len: int | None
    n_samples_per_prompt: int | None
    rollout_max_response_len: int | None
    micro_batch_size: int | None
    max_tokens_per_gpu: int | None
    device: str | None
    dtype: str | None
    require_fused_kernels: bool | None
    disable_kernels: str | Sequence[str] | None
    threads: int | None
    nproc_per_node: int | None
    nnodes: int | None
    devices_per_node: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    distributed_timeout_minutes: float | None
    max_restarts: int | None
    ray_address: str | None
    fully_async: bool | None
    tensor_model_parallel_size: int | None
    pipeline_model_parallel_size: int | None
    context_parallel_size: int | None
    expert_model_parallel_size: int | None
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    sequence_parallel: bool | None
    optimizer_cpu_offload: bool | None
