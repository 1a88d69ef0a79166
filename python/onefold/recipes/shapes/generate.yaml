rm-type: exact
rollout-temperature: 0
rollout-max-response-len: 3
