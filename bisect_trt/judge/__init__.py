"""Can rounding explain this tensor?"""
