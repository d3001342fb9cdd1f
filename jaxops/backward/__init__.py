"""The `_bp` rules, a module for each family. Each is linear in `grad` and is differentiable itself."""
