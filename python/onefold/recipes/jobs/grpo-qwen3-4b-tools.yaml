# 2 devices of 64 GB: an agent that uses a calculator on maths, with LoRA. Add --prompt-data.
model: Qwen/Qwen3-4B
nproc-per-node: 2
train-type: lora
lora-rank: 32
tools: onefold.recipes.calculator.tool:calculator
system: 'Use the calculator for arithmetic. Put the final answer in \boxed{}.'
enable-thinking: false
max-turns: 8
rm-type: math
num-rollout: 200
rollout-batch-size: 32
rollout-max-prompt-len: 1024
rollout-max-response-len: 4096
save-interval: 20
