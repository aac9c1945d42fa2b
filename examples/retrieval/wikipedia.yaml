# Wikipedia's image and text pairs (Rasiwasia et al., 2010), with their ten classes.
# Put the folder wikipedia_xmodal, with its MAT file and its lists, beside this file.
task: retrieval
data:
  train:
    views:
      image: wikipedia_xmodal/raw_features.mat:I_tr
      text: wikipedia_xmodal/raw_features.mat:T_tr
    labels: wikipedia_xmodal/trainset_txt_img_cat.list:-1
  test:
    views:
      image: wikipedia_xmodal/raw_features.mat:I_te
      text: wikipedia_xmodal/raw_features.mat:T_te
    labels: wikipedia_xmodal/testset_txt_img_cat.list:-1
  relevance: class
