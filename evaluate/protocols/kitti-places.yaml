# KITTI against indoor classes. --ood is Places365's 256×256 train directory.
familiar: {resize: [192, 640]}
unfamiliar: {resize: [192, 640]}
patterns: ["**/art_gallery/*.jpg", "**/bathroom/*.jpg", "**/dining_room/*.jpg", "**/home_office/*.jpg", "**/hospital_room/*.jpg", "**/kitchen/*.jpg"]
first: 50
