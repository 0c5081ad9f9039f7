"""The gate: its policy, the waivers that excuse a change, and its decision as text."""
