"""Where does it go wrong?"""
