"""Runs a job's ranks on several machines.

A *node* is one pytest process that torchrun started. Node 0, the *leader*, supervises every rank.
Each *follower* starts its *share* of the ranks, and relays their messages over its *link*.
"""
