"""The programs that Lockstep is compared with. Each module runs in its own processes.

The benchmark process never imports them. If it loaded PyTorch, it would share pages with the
baselines and lower their proportional set size (PSS).
"""
