# Two views of 2,000 handwritten digits (Duin and others, UCI): pixels, and Fourier coefficients.
# Put the folder mfeat, with the CSV files of the mvlearn package, beside this file.
task: retrieval
data:
  train:
    views:
      pix: mfeat/mfeat-pix.csv:0:-1   # all but the last column
      fou: mfeat/mfeat-fou.csv:0:-1
    labels: mfeat/mfeat-pix.csv:-1
  test: 0.2
