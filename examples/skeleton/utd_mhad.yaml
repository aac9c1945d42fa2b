# 27 actions, on a CPU. Put the Skeleton folder of UTD-MHAD beside this file.
task: skeleton
data:
  train: Skeleton
  pattern: "a{label}_s{subject}_t{trial}_skeleton.mat"
  variable: d_skel
  axes: [joint, xyz, frame]
  layout: utd20
  valid: null                                # four people are too few to spare one
  test: {where: {subject: [2, 4, 6, 8]}}     # the usual cross-subject division
epochs: 60
