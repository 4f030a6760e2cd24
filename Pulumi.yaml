name: gpuherd
description: A GPU cluster for `fab deploy`
runtime:
  name: python
  options:
    toolchain: pip  # Without this, a uv.lock or poetry.lock makes Pulumi choose another environment.
options:
  refresh: always  # Without this, `pulumi destroy` fails once EC2 has forgotten a node that ended.
# An empty default means "not set". Types and real defaults are in gpuherd's ClusterSpec.
config:
  backend: {default: "", description: "aws (default), local, ssh or slurm"}
  preset: {default: "", description: "A named set of these keys; explicit keys win"}
  instanceType: {default: "", description: "EC2 instance type (default g4dn.xlarge)"}
  gpu: {default: "", description: "In place of instanceType: a GPU, like L4 or A100:8, for the cheapest type that has it"}
  nodes: {default: "", description: "Number of nodes (default 1); for slurm, of each job that names none"}
  region: {default: "", description: "AWS region (default: aws:region, the AWS profile's, else us-east-1)"}
  fallbackTypes: {default: "", description: "Instance types that `fab up` tries next, comma-separated"}
  fallbackRegions: {default: "", description: "Regions that `fab up` tries next for a new cluster, comma-separated"}
  ami: {default: "", description: "base (default), pytorch, single-cuda, amazon-linux or an AMI id"}
  diskGb: {default: "", description: "Root disk size in GB (default: from the image)"}
  zone: {default: "", description: "Availability zone (default: one that offers the type)"}
  spot: {default: "", description: "Rent spot instances (default false)"}
  efa: {default: "", description: "Attach an Elastic Fabric Adapter (default false)"}
  access: {default: "", description: "ssh (default), or ssm to open no port"}
  allowFrom: {default: "", description: "Addresses that may use SSH (default: the caller's)"}
  subnetId: {default: "", description: "An existing subnet (default: a VPC of the cluster's own)"}
  tags: {default: "", description: "Extra tags, like course=nlp,team=3"}
  permissionsBoundary: {default: "", description: "The ARN of a policy that bounds every role of the cluster"}
  budget: {default: "", description: "Dollars for the cluster from up to destroy (default 20), or none"}
  idleTimeout: {default: "", description: "Stop an idle node after this long (default 30m on aws, else none)"}
  deleteAfter: {default: "", description: "Terminate a node that has been stopped this long (default: before the cap), or none"}
  keepResults: {default: "", description: "Expiry of all results in the S3 store (default: 90d, for those that have been fetched)"}
  notify: {default: "", description: "A webhook to call when a job ends, at 80% of the budget and at a stop; set it with --secret"}
  hosts: {default: "", description: "For ssh: [user@]host[:port] or SSH config aliases, comma-separated. For slurm: the login node"}
  workDir: {default: "", description: "For ssh and slurm: the one folder gpuherd writes in (default ~/.gpuherd)"}
  slurmOptions: {default: "", description: "For slurm: sbatch options for every job, like partition=gpu account=nlp"}
  hourlyUsd: {default: "", description: "The price of one node, or on slurm of one GPU (default: list price on aws, else 0)"}
