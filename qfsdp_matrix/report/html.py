def render(runs): return ""
