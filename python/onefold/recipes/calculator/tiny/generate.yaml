rm-type: math
max-turns: 2
rollout-max-response-len: 48
rollout-temperature: 0
