"""What becomes of each field of `TrainingArguments`. A test requires every field to be here."""

from typing import TYPE_CHECKING, Any

import transformers

from coordinator.transformers.overrides import replaced

HONOURED = """
    accelerator_config activation_checkpointing activation_checkpointing_kwargs adam_beta1
    adam_beta2 adam_epsilon batch_eval_metrics bf16 bf16_full_eval data_seed dataloader_drop_last
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor disable_tqdm
    eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps eval_strategy
    eval_use_gather_object fp16_full_eval full_determinism generation_config generation_max_length
    generation_num_beams gradient_accumulation_steps gradient_checkpointing
    gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo
    hub_revision hub_strategy hub_token ignore_data_skip include_for_metrics
    include_num_input_tokens_seen label_names label_smoothing_factor learning_rate
    length_column_name load_best_model_at_end log_level logging_dir logging_first_step
    logging_nan_inf_filter logging_steps logging_strategy lr_scheduler_kwargs lr_scheduler_type
    max_grad_norm max_steps metric_for_best_model neftune_noise_alpha num_train_epochs optim
    optim_args optim_target_modules output_dir per_device_eval_batch_size
    per_device_train_batch_size predict_with_generate prediction_loss_only project push_to_hub
    remove_unused_columns report_to restore_callback_states_from_checkpoint run_name save_only_model
    save_steps save_strategy save_total_limit seed tf32 torch_compile torch_compile_backend
    torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id
    trackio_static_space_id train_sampling_strategy use_cache use_cpu warmup_ratio warmup_steps
    weight_decay
"""

# These are for several Trainer processes, for a refused feature, or for the script itself to read.
# SIGTERM saves whatever `enable_jit_checkpoint` is.
NO_BEARING = """
    average_tokens_across_devices ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph ddp_timeout do_eval do_predict do_train
    enable_jit_checkpoint fsdp_config liger_kernel_config local_rank log_level_replica
    log_on_each_node resume_from_checkpoint save_on_each_node sortish_sampler
"""

_WHOLE_MODEL = "Each worker needs the whole model. Leave it out, or use transformers' own Trainer."

# Each is refused unless it has its default, which is false or empty for all but the last.
REFUSED = {
    "fp16": "Its loss scaler has to step the optimizer, which is hosted. Use `bf16=True`.",
    "deepspeed": _WHOLE_MODEL,
    "fsdp": _WHOLE_MODEL,
    "parallelism_config": _WHOLE_MODEL,
    "auto_find_batch_size": "A worker's memory would decide what is trained. Set "
    "`per_device_train_batch_size`, and raise `gradient_accumulation_steps` to match.",
    "use_liger_kernel": "It would patch only the script's process. Apply Liger in the `setup` of a "
    "coordinator that you pass as `coordinator=`.",
    "debug": "Its hooks would stay in the script. Debug with transformers' own Trainer.",
    "skip_memory_metrics": "They would be the script's, and not the workers'. Leave it true.",
}


# These trainers of TRL sample from the model in `training_step`, and keep the samples for later.
_ONLINE = """
    AsyncDistillationTrainer AsyncGRPOTrainer DistillationTrainer GOLDTrainer GRPOTrainer
    IWOPDTrainer OnlineDPOTrainer PPOTrainer RLOOTrainer SDFTTrainer SDPOTrainer
"""

_Base: Any = transformers.TrainingArguments if TYPE_CHECKING else object


class ArgumentsMixin(_Base):  # type: ignore[misc]
    """Lets a script without a GPU ask for `bf16` and `tf32`, since its workers may have GPUs.

    Put it before a subclass: `class SFTConfig(ArgumentsMixin, trl.SFTConfig)`.
    """

    def __post_init__(self) -> None:
        with replaced(self, tf32=None):
            super().__post_init__()

    def _validate_args(self) -> None:
        with replaced(self, use_cpu=True):
            super()._validate_args()


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):  # type: ignore[misc]
    """`transformers.TrainingArguments`, for a script whose own machine may have no GPU."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    """The same for `transformers.Seq2SeqTrainingArguments`."""


def check_trainer(kind: type) -> None:
    for each in kind.__mro__:
        is_ours = each.__module__.startswith(("coordinator.", "transformers."))
        if "_clip_grad_norm" in vars(each) and not is_ours:
            raise ValueError(
                f"{each.__name__} has its own `_clip_grad_norm`, but the gradients are on the "
                "servers. Set `max_grad_norm=0`, and clip in a step hook of the optimizer."
            )
        if each.__module__.startswith("trl.") and each.__name__ in _ONLINE.split():
            raise ValueError(
                f"{each.__name__} cannot run on workers: it samples from the model in one batch, "
                "and keeps the samples for later ones. Use TRL's own trainer, without the mixin."
            )


def check(args: Any) -> None:
    if getattr(args, "mixed_precision", "no") not in ("no", "bf16") and not args.fp16:
        raise ValueError(
            f"this Trainer does not take ACCELERATE_MIXED_PRECISION={args.mixed_precision}. "
            f"{REFUSED['fp16']}"
        )
    for name, remedy in REFUSED.items():
        value = getattr(args, name, None)
        if bool(value) != (name == "skip_memory_metrics"):
            raise ValueError(f"this Trainer does not take `{name}={value!r}`. {remedy}")
    optim = getattr(args.optim, "value", args.optim)
    if any(word in optim for word in ("lomo", "layerwise", "schedule_free")):
        raise ValueError(
            f"this Trainer does not take `optim={optim!r}`, which changes the weights outside the "
            "optimizer's step. Choose another, such as 'adamw_torch'."
        )
    if args.world_size > 1:
        raise ValueError(
            "this Trainer starts its own workers. Run the script with `python`, and not with "
            "`torchrun` or `accelerate launch`."
        )
