rm-type: math
max-turns: 2
rollout-max-response-len: 96
rollout-temperature: 0
