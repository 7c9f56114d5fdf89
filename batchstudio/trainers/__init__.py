"""The `Adapter` of each trainer that batchstudio knows, and how `run` and `watch` find one."""
