# NYU test rooms against outdoor classes. --ood is Places365's 256×256 train directory.
familiar: {resize: [240, 320], crop: [224, 288]}
unfamiliar: {resize: [288, 288], crop: [224, 288]}
patterns: ["**/butte/*.jpg", "**/cliff/*.jpg", "**/corn_field/*.jpg", "**/desert_road/*.jpg", "**/harbor/*.jpg", "**/highway/*.jpg"]
first: 50
