"""Boxes: reading them from outputs, matching them, scoring them against labels, and drawing them."""
