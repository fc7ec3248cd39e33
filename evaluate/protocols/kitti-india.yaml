# KITTI against India Driving. --ood is the directory that holds leftImg8bit.
familiar: {resize: [192, 640]}
unfamiliar: {resize: [192, 640]}
patterns: ["leftImg8bit/test/**/*.png"]
first: 300
