"""Graph passes: rewrite a traced model, and say what that cost."""
