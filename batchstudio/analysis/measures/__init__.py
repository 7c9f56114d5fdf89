"""What the checks measure in a history: episodes, overlaps, drives, the reward, and gait."""
