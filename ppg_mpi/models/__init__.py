"""Encoders and the policy and value model."""
