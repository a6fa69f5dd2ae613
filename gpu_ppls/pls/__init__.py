"""The PLS algorithm, for any device, operator and number of ranks.

The letters are the papers': X is n×m, Y is n×l, and factor a has weights w, scores t, loadings p
and q, and the rotation r for which t = X r. S is X'Y after deflation, and F the residual of Y.
Arrays lead with an axis of B models, and keep m last: W is (B, k, m) and S is (B, l, m).
"""
