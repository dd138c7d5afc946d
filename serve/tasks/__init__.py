"""What a model can be asked to do. A task owns its request, its validation and its reply.

It knows no protocol, no Ray and no torch: it reads the model's card, and works through a `Context`.
"""
