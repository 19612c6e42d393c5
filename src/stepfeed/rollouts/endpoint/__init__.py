"""The OpenAI-compatible endpoint through which an agent talks to the policy."""
