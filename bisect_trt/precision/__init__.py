"""Which nodes must stay in fp32, and why?"""
