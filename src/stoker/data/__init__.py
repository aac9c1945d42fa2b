"""From the user's data to batches: conversion, splits, order and loading."""
